# torchx run components.py:pipeline_train --config apps/chat.yaml
# The data is model-written.
out: runs/chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: apps/data/chats.jsonl
  eval_fraction: 0.2
  micro_tokens: 256
train:
  microbatches: 2
  epochs: 2
  lr: 1e-4
