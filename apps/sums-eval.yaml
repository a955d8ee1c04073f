# Scores a model's answers to word problems. docs/training/project.md uses it.
out: runs/before
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: apps/data/sums-test.csv
  chat: true
  prompt: question
infer:
  task: generate
  max_new_tokens: 32
  rewards: final_number
  answer: number
