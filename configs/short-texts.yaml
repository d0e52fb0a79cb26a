# Posts, reviews or messages in JSON Lines. Most are shorter than a block, so they are joined.
#   lmstream train configs/short-texts.yaml data.train=posts.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: posts/*.jsonl.gz
  text_field: text
  block_size: 512
  short_texts: pack
train:
  tokens: 100_000_000
  batch_size: 32
  lr: 2.0e-4
  schedule: linear
