# Adapts RoBERTa to a corpus, before it is given a task.
#   lmstream train configs/masked.yaml data.train=/data/corpus
task: masked
model:
  name: FacebookAI/roberta-base
data:
  train: corpus/
  short_texts: pack
train:
  batch_size: 32
  lr: 1.0e-4
