# torchx run components.py:pipeline_infer --config apps/generate.yaml
out: runs/definitions
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: apps/data/glossary.csv
  prompt: "In one sentence, what is {term}?"
  chat: true
infer:
  task: generate
  max_new_tokens: 48
