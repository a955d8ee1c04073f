# python apps/pictures.py pictures
# torchx run components.py:pipeline_train --config apps/pictures.yaml
out: runs/pictures
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16, merge: true}
data:
  path: pictures/train.jsonl
  eval_path: pictures/test.jsonl
  # One tile of 512 by 512 pixels. The processor would make 17.
  image_pixels: 262144
  micro_tokens: 192
infer:
  max_new_tokens: 6
  answer: completion
train:
  epochs: 3
  microbatches: 2
  lr: 1e-3
  eval_metric: exact_match
  eval_every: epoch
  eval_first: true
  eval_samples: 1
