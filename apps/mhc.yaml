# torchx run components.py:pipeline_train --config apps/mhc.yaml
# A DeepSeek-V4 of 1.4M parameters, from scratch, with a token for each byte. The indexer warms up first.
out: runs/mhc
model:
  name: apps/mhc
  init: random
  precision: fp32  # at this width bf16 is slower
code:
  data: apps/mhc/lockers.py:rows
data:
  micro_tokens: 1024
train:
  microbatches: 4
  steps: 150
  indexer_warmup_steps: 40
  indexer_warmup_lr: 5e-3
  lr: 3e-3
  warmup_steps: 5
  router_loss: 0.01
  eval_every: 50
