# One machine with eight GPUs. lmstream starts a process on each; the batch is 256 blocks on any number.
#   lmstream train configs/eight-gpus.yaml data.train=/data/corpus
model:
  name: TinyLlama/TinyLlama_v1.1
data:
  train: corpus/
  block_size: 2048
  short_texts: pack
train:
  batch_size: 256
  lr: 1.0e-4
checkpoint:
  every: 30m
