# A model of 8B parameters on one 12 GB GPU: LoRA, on frozen weights in 4 bits. It needs bitsandbytes.
#   lmstream check configs/8b-12gb.yaml --gpu 12GB
#   lmstream train configs/8b-12gb.yaml data.train=/data/corpus
model:
  name: Qwen/Qwen3-8B-Base
data:
  train: corpus/
  block_size: 2048
  short_texts: pack
lora:
  rank: 16
  alpha: 32
  base: nf4
train:
  batch_size: 16
  activation_checkpointing: true
  lr: 2.0e-4
