# BERT-large on SQuAD 1.1 or 2.0. A step is 24 windows on any number of GPUs: they share it out,
# and each takes as many at once as its memory holds.
#   lmstream train configs/squad-bert-large.yaml data.train=train-v1.1.json data.eval=dev-v1.1.json
task: qa
model:
  name: google-bert/bert-large-uncased-whole-word-masking
data:
  train: train-v1.1.json
  block_size: 384
train:
  epochs: 2
  batch_size: 24
  lr: 3.0e-5
  schedule: linear
