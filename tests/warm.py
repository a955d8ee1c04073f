"""What the fork server does once, so that no rank has to."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

LIBRARIES = [
    "pytest",
    "hypothesis",
    "datasets",
    "bitsandbytes",
    "peft.tuners.lora.bnb",
    "torch.utils.tensorboard",
]
MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "deepseek_v4")]
for module in [*LIBRARIES, *MODELS, "stagerun.apps.worker", "stagerun.cli.main", "reference", "runs"]:
    importlib.import_module(module)
# The first call compiles a thousand patterns.
get_checkpoint_conversion_mapping("llama")
# A rank's first full collection would otherwise copy every page that the imports filled.
gc.collect()
gc.freeze()
