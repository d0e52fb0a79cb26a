# Every weight of a 1B model on one 12 GB GPU: weights in bf16, and 8-bit AdamW. It needs bitsandbytes.
#   lmstream check configs/1b-full-12gb.yaml --gpu 12GB
#   lmstream train configs/1b-full-12gb.yaml data.train=/data/corpus
model:
  name: TinyLlama/TinyLlama_v1.1
data:
  train: corpus/
  block_size: 2048
  short_texts: pack
train:
  batch_size: 32
  weights: bf16
  optimizer: adamw8bit
  activation_checkpointing: true
  lr: 5.0e-5
