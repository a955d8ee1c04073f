"""Importing this gives lm-evaluation-harness the model `stagerun`.

lm-eval has no plugin mechanism. So for its command, `stagerun_lm_eval.pth` imports this as Python starts.
"""

import lm_eval.models  # noqa: F401
from lm_eval.api.registry import model_registry

if "stagerun" not in model_registry:
    model_registry.register("stagerun", target="stagerun.lm_eval.model:StagerunLM")
