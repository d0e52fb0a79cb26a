# English GPT-2 learns another language, with a tokenizer of its own. See docs/guides/new-language.md.
#   lmstream tokenizer train configs/new-language.yaml data.train=/data/corpus --to tokenizer
#   lmstream train configs/new-language.yaml data.train=/data/corpus model.tokenizer=tokenizer/
# To keep its English, add --extend to the first command, and train.lr=1e-4 to the second.
model:
  name: openai-community/gpt2
data:
  train: corpus/
  short_texts: pack
unfreeze:
  at: plateau
train:
  batch_size: 32
  lr: 3.0e-4
eval:
  every: 200
