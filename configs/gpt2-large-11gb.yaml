# GPT-2-large on one 11 GB GPU. It is for a card without bf16.
#   lmstream check configs/gpt2-large-11gb.yaml --gpu 11GB
#   lmstream train configs/gpt2-large-11gb.yaml data.train=/data/corpus
model:
  name: openai-community/gpt2-large
data:
  train: corpus/
  block_size: 1024
train:
  batch_size: 32
  precision: fp16
  optimizer: adafactor
  activation_checkpointing: true
  lr: 1.0e-4
checkpoint:
  every: 30m
