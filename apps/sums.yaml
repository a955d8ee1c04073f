# Word problems, with LoRA. docs/training/project.md goes on from here.
out: runs/sums
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  path: apps/data/sums.csv
  chat: true
  prompt: question
  completion: answer
  eval_fraction: 0.2
  micro_tokens: 256
train:
  microbatches: 2
  epochs: 4
  lr: 1e-3
  warmup_ratio: 0.1
  eval_every: 4
  eval_first: true
  eval_samples: 1
  best: eval_loss
  patience: 3
infer:
  max_new_tokens: 32
