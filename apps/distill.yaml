# torchx run components.py:pipeline_train --config apps/distill.yaml
# The data is model-written.
out: runs/distill
model:
  name: HuggingFaceTB/SmolLM2-135M
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  path: apps/data/sums.csv
  eval_path: apps/data/sums-solved.csv
  prompt: "Question: {question}\nAnswer:"
  completion: " {answer}"
train:
  task: distill
  epochs: 2
  eval_first: true
