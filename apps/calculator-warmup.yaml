# Teaches the form of a call, on plain sums. docs/training/tools.md has the commands.
out: runs/calculator-warmup
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  path: arithmetic/worked.jsonl
  chat_template: apps/calculator.jinja
  micro_tokens: 192
rl:
  tools: apps/arithmetic.py:calculate
train:
  microbatches: 2
  epochs: 2
  lr: 1e-3
