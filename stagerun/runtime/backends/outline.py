"""A model with no weights, its adapter, and what they would cost. Jobs and the commands share these."""

from typing import Any

import torch

from stagerun.errors import JobError
from stagerun.models.cut.skeleton import find_layers, meta_model
from stagerun.models.lora import Adapter
from stagerun.models.quantization.settings import Quantization
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.planner.cost_model import CostModel, profile
from stagerun.spec.job import Job
from stagerun.store.record import MODEL_RULES


def outline(
    source: ModelSource, job: Job, dtype: torch.dtype, training: bool, rules: int = MODEL_RULES
) -> tuple[Any, Adapter | None]:
    """The whole model on the meta device, and its adapter."""
    try:
        model = meta_model(source.config, dtype)
        find_layers(model)
    except Exception as error:
        raise JobError(
            f"Cannot build {source.name}, a {source.config.model_type} model: {error!r}."
        ) from None
    if source.adapter and training:
        raise JobError(
            f"{source.adapter} is an adapter. To train on from it, merge it first, as `stagerun export "
            "--merge` does."
        )
    if source.adapter:
        return model, Adapter.stored(source, model)
    wanted = training and job.model.lora.rank
    return model, Adapter.new(job.model.lora, model, source, job.train.seed, rules > 1) if wanted else None


def stored_quantization(source: ModelSource, job: Job) -> Quantization | None:
    return source.quantization if job.model.init == "pretrained" else None


class Costs:
    """Gives the cost model of a job, and of the changed jobs that advice tries."""

    def __init__(
        self,
        source: ModelSource,
        model: Any,
        adapter: Adapter | None,
        training: bool,
        labelled: float,
        on_gpu: bool,
    ) -> None:
        self._source, self._model, self._training = source, model, training
        self._adapter, self._labelled, self._on_gpu = adapter, labelled, on_gpu
        self._advised_adapter: Adapter | None = None

    def __call__(self, job: Job) -> CostModel:
        source, adapter = self._source, self._adapter
        if self._training and job.model.lora.rank and not adapter:
            if not self._advised_adapter:
                self._advised_adapter = Adapter.new(job.model.lora, self._model, source, 0, True)
            adapter = self._advised_adapter
        quantization = stored_quantization(source, job)
        return profile(
            self._model,
            job,
            self._training,
            adapter,
            self._labelled,
            quantization,
            source.stored_size,
            self._on_gpu,
        )
