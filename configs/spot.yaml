# A machine that may vanish with its disk. Run the same command on each new one; see docs/guides/long-runs.md.
#   lmstream train configs/spot.yaml checkpoint.remote=s3://my-bucket/runs/spot data.train=s3://my-bucket/corpus
model:
  name: openai-community/gpt2
data:
  train: corpus/
train:
  batch_size: 64
checkpoint:
  every: 10m # with one upload, the most work that a lost machine costs
  keep: 2
