# torchx run components.py:pipeline_train --config apps/classify.yaml
# torchx run components.py:pipeline_infer --config apps/classify.yaml --model runs/tickets/model --out runs/sorted
# The tickets and their labels are model-written. Each of the four classes has a quarter of the rows.
out: runs/tickets
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  path: apps/data/tickets.csv
  eval_fraction: 0.3
  micro_tokens: 64
train:
  task: classify
  microbatches: 2
  epochs: 4
  lr: 2e-4
  warmup_steps: 2
  eval_every: 5
infer:
  task: classify
