# What `pipeline_train` runs when it is given no config, model or data.
# train.jsonl and eval.jsonl, beside this file, are model-written.
out: runs/demo
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  prompt: "Ticket: {ticket}\nTriage:"
  completion: " {triage}"
  micro_tokens: 128
train:
  microbatches: 4
  steps: 10
  lr: 2e-4
  warmup_steps: 2
  eval_every: 5
