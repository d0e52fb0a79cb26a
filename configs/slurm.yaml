# A 7B model in shards, over several machines. docs/guides/large-models.md has the batch script.
#   srun lmstream train configs/slurm.yaml run=/shared/runs/7b data.train=/shared/corpus
model:
  name: allenai/OLMo-2-1124-7B
data:
  train: corpus/
  block_size: 4096
  short_texts: pack
train:
  batch_size: 512
  lr: 3.0e-5
  parallel: fsdp
  activation_checkpointing: true
  max_time: 23h30m
  stop_exit_code: 75
checkpoint:
  every: 1h
  keep: 2
