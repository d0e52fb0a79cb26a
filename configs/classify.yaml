# A sentiment classifier, from a table with the columns `text` and `label`.
#   lmstream train configs/classify.yaml data.train=train.tsv data.eval=dev.tsv
task: classify
model:
  name: distilbert/distilbert-base-uncased
data:
  train: train.tsv
  block_size: 128
train:
  epochs: 1
  batch_size: 16
  lr: 5.0e-5
  schedule: linear
