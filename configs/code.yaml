# A model that completes your code and fills gaps in it, for an editor that asks llama.cpp's /infill.
#   lmstream train configs/code.yaml data.train=my-project/
#   lmstream export runs/code --format gguf --to code-gguf
model:
  # This small model has to learn gaps from the start. A code model, such as Qwen2.5-Coder, knows them already.
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: my-project/
  block_size: 1024
  packing: whole
  fim: 0.5
train:
  epochs: 2
  batch_size: 8
