version: 1
out: /tmp/job/run
device: cpu
model:
  name: /tmp/job/model
  init: pretrained
  precision: fp32
  export_dtype: fp32
  lora:
    rank: 0
    alpha: null
    dropout: 0.0
    targets: null
    merge: false
  quantize: none
  remote_code: false
  self_check: true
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
  micro_tokens: 2048
  micro_rows: 32
  buffer_rows: 300
  shuffle: true
  overlong: drop
  streaming: false
  shuffle_rows: 10000
  cache: null
code:
  model: null
  data: null
  task: null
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
  shard: false
  recompute: false
  cut: null
  memory_gb: null
train:
  task: causal_lm
  microbatches: 8
  steps: null
  epochs: 1
  seed: 0
  eval_every: 0
  optimizer: adamw
  lr: 2.0e-05
  lr_schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  clip: 1.0
  router_loss: 0.0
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
