# A chat model that knows your documents, and still chats.
#   lmstream train configs/documents.yaml data.train=library/ eval.quiz=quiz.csv
#   lmstream export runs/documents --format gguf --to documents-gguf
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: library/
  packing: whole
train:
  # A fact that is read once is rarely recalled.
  epochs: 8
  lr: 2.0e-4
