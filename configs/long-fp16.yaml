# Weeks on one GPU: GPT-2-large in fp16 over a large corpus. Weights, gradients and AdamW take 12.4 GB.
#   lmstream train configs/long-fp16.yaml data.train=/data/corpus
model:
  name: openai-community/gpt2-large
data:
  train: corpus/
  block_size: 1024
train:
  epochs: 1
  batch_size: 64
  precision: fp16
  lr: 5.0e-5
  schedule: cosine
  warmup_steps: 1000
checkpoint:
  every: 30m
  keep: 3
  milestones: 50_000
sample:
  every: 1h
log:
  every: 10
