# A small assistant, from JSON Lines with `messages`, or with `prompt` and `completion`.
#   lmstream train configs/chat.yaml data.train=conversations.jsonl
task: chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: conversations.jsonl
train:
  epochs: 2
  batch_size: 8
  lr: 1.0e-4
