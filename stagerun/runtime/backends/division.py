"""What rules out dividing a job's experts, or its packs, among ranks. Jobs and `stagerun plan` share this."""

from stagerun.common.errors import JobError
from stagerun.models import dropout
from stagerun.models.adapters.targets import OF_EXPERTS
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.experts.share import expert_count, require_divisible
from stagerun.planner.workload import Divisible
from stagerun.spec.job import Job, Kind


def divisible(job: Job, kind: Kind, tuning: Tuning, has_images: bool) -> Divisible:
    """It refuses keys that ask for more."""
    keys, model, adapter = job.parallel, tuning.model, tuning.adapter
    uses_dropout = kind == "train" and job.task(kind).uses_dropout
    drops_in_adapter = bool(uses_dropout and adapter and adapter.config.lora_dropout)
    drops_in_experts = drops_in_adapter and adapter and any(OF_EXPERTS in it for it in adapter.targets)
    # Dropout's random numbers would depend on the layout.
    of_experts = {
        "model.lora.dropout on the experts": drops_in_experts,
        "model.self_check=false": not job.model.self_check,
    }
    of_context = {
        "dropout, in the model's config.json or in model.lora.dropout": drops_in_adapter
        or (uses_dropout and dropout.is_on(model)),
        "images": has_images,
        "capture": job.capture.on,
        "generation, which takes a long prompt in pieces anyway": job.generates(kind),
        "model.self_check=false": not job.model.self_check,
    }
    of_experts["capture"] = job.capture.on
    for key, size, obstacles in (("ep", keys.ep, of_experts), ("cp", keys.cp, of_context)):
        for what in (name for name, applies in obstacles.items() if applies and (size or 1) > 1):
            raise JobError(f"parallel.{key}={size} does not go with {what}.")
    if keys.ep and keys.ep > 1:
        require_divisible(model, keys.ep)
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None)
    heads = heads if isinstance(heads, int) else 1
    if keys.cp and keys.cp > heads:
        raise JobError(
            f"parallel.cp={keys.cp} is more than the model's {heads} attention heads, which it divides."
        )
    return Divisible(
        0 if any(of_experts.values()) else expert_count(model), 1 if any(of_context.values()) else heads
    )
