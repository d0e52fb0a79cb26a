# A few books on a machine with no GPU.
#   lmstream train configs/cpu.yaml data.train=books/
model:
  name: distilbert/distilgpt2
data:
  train: books/
  block_size: 256
train:
  epochs: 2
  batch_size: 4
  lr: 1.0e-4
checkpoint:
  every: 10m
  keep: 2
sample:
  prompts:
    - It was late in the evening when
