"""How a job draws its tokens, from its keys and the model's generation config."""

from typing import Any, NamedTuple

from stagerun.errors import JobError
from stagerun.spec.job import Infer, Job, Kind
from stagerun.tasks.grpo import NEEDS_A_TEMPERATURE

# What transformers samples with, where a generation_config.json does not say.
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50}


class Sampling(NamedTuple):
    """As it stands, it is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, keys: Infer, published: Any, temperature: float = 0.0) -> "Sampling":
        """`published` is the model's generation config, or None. `temperature` is the job's default."""
        values: dict[str, Any] = {"temperature": temperature}
        if keys.generation_config and published:
            stated = {name: it for name in cls._fields if (it := getattr(published, name, None)) is not None}
            values = _TRANSFORMERS_DEFAULTS | stated if published.do_sample else stated | {"temperature": 0.0}
        return cls(**values | {name: it for name in cls._fields if (it := getattr(keys, name)) is not None})

    def describe(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in self._asdict().items())


def sampling_of(job: Job, kind: Kind, published: Any) -> Sampling:
    if not job.reinforces(kind):
        return Sampling.of(job.infer, published)
    sampling = Sampling.of(job.infer, published, temperature=1.0)
    if not sampling.temperature:
        raise JobError(f"The model's generation_config.json is greedy. {NEEDS_A_TEMPERATURE}")
    return sampling
