# torchx run components.py:pipeline_infer --config apps/score.yaml
# Add `--model runs/glossary/model --out runs/after` to see what finetune.yaml changed.
out: runs/glossary-scores
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  path: apps/data/glossary.csv
  prompt: "Define {term}:"
  completion: " {meaning}"
  micro_tokens: 128
