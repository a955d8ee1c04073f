# GRPO teaches the model to solve word problems with a calculator. docs/training/tools.md has the commands.
out: runs/calculator
model:
  name: runs/calculator-warmup/model
data:
  path: arithmetic/problems.jsonl
  eval_path: arithmetic/problems-test.jsonl
  chat: true
  micro_tokens: 512
rl:
  tools: apps/arithmetic.py:calculate
  rewards: final_number
  max_turns: 2
  prompts: 8
  samples: 4
  eval_temperature: 0
infer:
  max_new_tokens: 80
train:
  task: grpo
  microbatches: 4
  lr: 3e-4
  lr_schedule: constant
  steps: 16
  eval_first: true
  eval_samples: 1
