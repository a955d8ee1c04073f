"""Architectures that the self-check is known to refuse. This needs no torch, so they never reach the queue.

benchmarks/architectures.py compares these lists with what the self-check finds.
"""

from collections.abc import Mapping
from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.job import Job, Kind

_LOOPS = "it runs its layers in a loop"
_KEEPS_STATES = "it keeps the hidden states of earlier layers"
_OTHER_TOKENS = "its layers get other tokens than it is given"
_ONLY_WHOLE = {
    "dory": _LOOPS,
    "hrm_text": _LOOPS,
    "inkling2": _KEEPS_STATES,
    "inkling2_loop": _LOOPS,
    "inkling2_loop_text": _LOOPS,
    "inkling2_text": _KEEPS_STATES,
    "roformer": "its layers need its table of positions",
    "xlm": "it has no single list of layers",
}
_NEVER = {
    "cpmant": _OTHER_TOKENS,
    "prophetnet": _OTHER_TOKENS,
    "xlnet": "it does not predict the next token",
}
_ADVICE = "Choose one of the architectures that docs/reference/architectures.md lists as running."


def check_architecture(name: str, config: Mapping[str, Any], job: Job, kind: Kind, stages: int) -> None:
    """`config` is the content of config.json."""
    model_type = str(config.get("model_type"))
    if job.model.remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        return
    text = {**config, **(config.get("text_config") or {})}
    what = f"{name} is a {model_type} model"
    if config.get("is_encoder_decoder"):
        raise JobError(f"{what}, with an encoder. {_ADVICE}")
    if model_type in _NEVER:
        raise JobError(f"{what}: {_NEVER[model_type]}. {_ADVICE}")
    hybrid_layers = (text.get("layers_block_type") or []).count("hybrid")
    if model_type.startswith("zamba") and hybrid_layers > text.get("num_mem_blocks", 1):
        raise JobError(f"{what}: its layers share weights. {_ADVICE}")
    if model_type == "molmo2" and kind == "train":
        raise JobError(f"{what}, which trains only with its image inputs. It runs in pipeline_infer.")
    if model_type in _ONLY_WHOLE and stages > 1 and text.get("n_recurrent_loops") != 1:
        raise JobError(
            f"{what}, which cannot be cut: {_ONLY_WHOLE[model_type]}. Set parallel.pp=1, and if it is too "
            "large for a rank, parallel.shard=true."
        )
