# torchx run components.py:pipeline_train --config apps/dpo.yaml
# The data is model-written. Each rejected answer uses the wrong operation.
out: runs/dpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  path: apps/data/sums-pairs.csv
  chat: true
  eval_fraction: 0.2
  micro_tokens: 512
train:
  task: dpo
  microbatches: 2
  lr: 3e-4
  warmup_ratio: 0.1
  epochs: 3
  eval_every: 8
