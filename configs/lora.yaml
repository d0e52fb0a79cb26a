# LoRA: small checkpoints, little memory, and a merged model at the end.
#   lmstream train configs/lora.yaml data.train=/data/corpus
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: corpus/
lora:
  rank: 16
  alpha: 32
train:
  lr: 3.0e-4
