# A model of 8B parameters on one 24 GB GPU: LoRA, on frozen weights in bf16.
#   lmstream check configs/8b-24gb.yaml --gpu 24GB
#   lmstream train configs/8b-24gb.yaml data.train=/data/corpus
model:
  name: Qwen/Qwen3-8B-Base
data:
  train: corpus/
  block_size: 2048
  short_texts: pack
lora:
  rank: 16
  alpha: 32
  base: bf16
train:
  batch_size: 16
  activation_checkpointing: true
  lr: 2.0e-4
