# A model of about 70B parameters on eight 80 GB GPUs: LoRA, with the frozen weights sharded by FSDP.
#   lmstream check configs/70b-8x80gb.yaml --gpu 80GB --gpus 8
#   lmstream train configs/70b-8x80gb.yaml data.train=/data/corpus
model:
  name: Qwen/Qwen2.5-72B
data:
  train: corpus/
  block_size: 4096
  short_texts: pack
lora:
  rank: 16
  alpha: 32
  base: bf16
train:
  batch_size: 64
  parallel: fsdp
  activation_checkpointing: true
  lr: 1.0e-4
checkpoint:
  every: 30m
