# Sentence pairs: GLUE's MRPC, from its files as they come.
#   lmstream train configs/mrpc.yaml data.train=MRPC/train.tsv data.eval=MRPC/dev.tsv
task: classify
model:
  name: google-bert/bert-base-cased
data:
  train: MRPC/train.tsv
  text_field: "#1 String"
  pair_field: "#2 String"
  label_field: Quality
  labels: [different, same]  # names for the file's 0 and 1
  block_size: 128
train:
  epochs: 3
  batch_size: 32
  lr: 2.0e-5
  schedule: linear
