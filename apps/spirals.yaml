# torchx run components.py:pipeline_train --config apps/spirals.yaml
out: runs/spirals
code:
  model: apps/spirals.py:Stage
  data: apps/spirals.py:rows
  task: apps/spirals.py:Classify
data:
  micro_rows: 16
train:
  microbatches: 4
  epochs: 5
  lr: 1e-2
  eval_every: 40
