# Teaches the form of a call, and not which operation to choose. docs/training/tools.md has the commands.
out: runs/calculator-warmup
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  path: arithmetic/guesses.jsonl
  chat_template: apps/calculator.jinja
  micro_tokens: 224
rl:
  tools: apps/arithmetic.py:calculate
train:
  microbatches: 2
  epochs: 1
  lr: 1e-3
