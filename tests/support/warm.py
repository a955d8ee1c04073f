"""What the fork server does once, so that no rank has to."""

import gc
import importlib
import importlib.util

gc.disable()

import torch  # noqa: E402
from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

LIBRARIES = [name for name in ("pytest", "hypothesis", "datasets", "peft") if importlib.util.find_spec(name)]
# With a GPU, importing bitsandbytes starts CUDA, after which no rank could be forked.
if importlib.util.find_spec("bitsandbytes") and not torch.cuda.device_count():
    LIBRARIES += ["bitsandbytes", "peft.tuners.lora.bnb", "torch.utils.tensorboard"]
FAMILIES = ("llama", "gpt2", "qwen3", "qwen3_moe", "deepseek_v4")
MODELS = [f"transformers.models.{name}.modeling_{name}" for name in FAMILIES]
OURS = ["stagerun.apps.worker", "stagerun.apps.entry", "stagerun.cli.main", "stagerun.report.page"]
for module in [*LIBRARIES, *MODELS, *OURS, "reference", "runs"]:
    importlib.import_module(module)
# The first call compiles a thousand patterns.
get_checkpoint_conversion_mapping("llama")
# A full collection in a rank would copy every page that the imports filled, which takes most of a second.
# The training loop unfreezes them when it ends, so full collections also run only when they are asked for.
gc.freeze()
gc.set_threshold(*gc.get_threshold()[:2], 10**9)
gc.enable()
