version: 1
out: /tmp/job/run
device: cpu
model:
  name: /tmp/job/model
  init: pretrained
  precision: fp32
  export_dtype: fp32
data:
  path: /tmp/job/rows.jsonl
  format: auto
  quotes: true
  config: null
  split: null
  eval_path: null
  eval_split: null
  eval_fraction: null
  text: null
  prompt: null
  completion: null
  messages: null
  chat_template: null
  tokens: null
  micro_tokens: 48
  buffer_rows: 5
  shuffle: true
  overlong: truncate
  streaming: false
  shuffle_rows: 10000
  cache: null
packing:
  cost: null
  selector: tightest
  encoder: null
  packer: null
  batch_encoder: null
  state: auto
parallel:
  pp: null
  schedule: auto
train:
  task: causal_lm
  microbatches: 3
  steps: 9
  epochs: 1
  seed: 0
  eval_every: 0
  optimizer: adamw
  lr: 0.01
  lr_schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  clip: 1.0
  nonfinite: stop
  deterministic: false
checkpoint:
  every: 0
  minutes: 10
  keep: 2
  background: true
time:
  budget_minutes: null
  startup_minutes: 120
  step_minutes: 20
infer:
  task: score
