"""A model with no weights, its adapter, and what they would cost. Jobs and the commands share these."""

from dataclasses import replace

import torch

from stagerun.models.adapters import targets
from stagerun.models.adapters.choosing import tuning_for_inference, tuning_for_training
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.skeleton import checked_meta_model
from stagerun.models.embedding.folder import read_folder
from stagerun.models.quantization.settings import Quantization
from stagerun.models.weights.source import ModelSource
from stagerun.planner.cost_model import CostModel, profile
from stagerun.spec.job import Job
from stagerun.spec.origin import with_keys_of_adapter
from stagerun.store.record import Resolved


def outline(
    source: ModelSource, job: Job, dtype: torch.dtype, training: bool, began_with: Resolved | None = None
) -> Tuning:
    """The whole model on the meta device, with what the job adds to it and trains."""
    model, chosen = checked_meta_model(source.config, dtype, source.name), began_with or Resolved()
    tuning = (
        tuning_for_training(source, model, job, chosen.adapted)
        if training
        else tuning_for_inference(source, model)
    )
    if job.model.quantize == "none" or "experts" in chosen.quantized:
        return tuning
    return replace(tuning, unquantized=frozenset(map(targets.parameter_name, targets.expert_stacks(model))))


def with_keys_of(source: ModelSource, job: Job, training: bool) -> Job:
    """A job that trains an adapter further has that adapter's keys. An embedding model may ask for chats."""
    embeds = job.task("train" if training else "infer").head == "pooled"
    if embeds and read_folder(source.embedding_repo).uses_chat_template:
        return job.model_copy(update={"data": job.data.model_copy(update={"chat": True})})
    if not (source.adapter and training):
        return job
    job = with_keys_of_adapter(job, source.adapter_config)
    if job.task("train").uses_dropout:
        return job
    lora = job.model.lora.model_copy(update={"dropout": 0.0})
    return job.model_copy(update={"model": job.model.model_copy(update={"lora": lora})})


def stored_quantization(source: ModelSource, job: Job) -> Quantization | None:
    return source.quantization if job.model.init == "pretrained" else None


class Costs:
    """Gives the cost model of a job, and of the changed jobs that advice tries."""

    def __init__(
        self,
        source: ModelSource,
        tuning: Tuning,
        training: bool,
        labelled: float,
        on_gpu: bool,
        pixels: float = 0,
    ) -> None:
        self._source, self._tuning, self._training = source, tuning, training
        self._labelled, self._on_gpu, self._pixels = labelled, on_gpu, pixels
        self._advised: Tuning | None = None

    def __call__(self, job: Job) -> CostModel:
        source, tuning = self._source, self._tuning
        if self._training and job.model.lora.rank and not tuning.adapter:
            self._advised = self._advised or tuning_for_training(source, tuning.model, job)
            tuning = self._advised
        quantization = stored_quantization(source, job)
        return profile(
            tuning,
            job,
            self._training,
            self._labelled,
            quantization,
            source.stored_size,
            self._on_gpu,
            self._pixels,
        )
