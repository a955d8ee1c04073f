# torchx run components.py:pipeline_train --config apps/finetune.yaml
# The data is model-written.
out: runs/glossary
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  path: apps/data/glossary.csv
  prompt: "Define {term}:"
  completion: " {meaning}"
  micro_tokens: 128
train:
  microbatches: 2
  epochs: 2
  lr: 1e-4
