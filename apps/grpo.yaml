# GRPO teaches the model to compare two numbers. docs/training/reinforcement.md has the commands.
out: runs/grpo
model:
  name: HuggingFaceTB/SmolLM2-135M
  lora: {rank: 16}
data:
  path: arithmetic/comparisons.jsonl
  eval_path: arithmetic/comparisons-test.jsonl
  micro_tokens: 256
rl:
  prompts: 16
  rewards: [exact_match, "apps/arithmetic.py:names_one_of_them"]
  weights: [1, 0]
  eval_temperature: 0
infer:
  max_new_tokens: 3
train:
  task: grpo
  microbatches: 4
  lr: 3e-4
  lr_schedule: constant
  steps: 20
  eval_every: 5
  eval_first: true
  eval_samples: 1
