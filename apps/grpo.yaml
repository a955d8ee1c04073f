# torchx run components.py:pipeline_train --config apps/grpo.yaml
# The data is model-written. Only the rewards see its answers.
out: runs/grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  path: apps/data/sums.csv
  chat: true
  prompt: '{question} End with "The answer is" and the number.'
  eval_fraction: 0.4
  micro_tokens: 512
infer:
  max_new_tokens: 32
rl:
  prompts: 4
  rewards: [regex, final_number, length_penalty]
  weights: [1, 1, 0.2]
  regex: 'The answer is \d+\.$'
  answer: number
train:
  task: grpo
  microbatches: 4
  lr: 3e-4
  lr_schedule: constant
  steps: 15
  eval_every: 5
  eval_first: true
  eval_samples: 1
