"""A reward model as a reward. It reads a completion exactly as a job that classifies would."""

import datetime
from typing import Any

import peft
import torch

from stagerun.common.errors import JobError
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape
from stagerun.models.classifier import model_class
from stagerun.models.weights.opening import open_source
from stagerun.rewards.protocol import Answer
from stagerun.runtime.open_data import encoder_for
from stagerun.spec.job import unflatten
from stagerun.spec.model_format import pinned_by, with_model_format
from stagerun.storage.hub import Commits
from stagerun.tasks.registry import key_for

# Of a GPU's free memory. The rest is for the job's own model.
_MOST_GPU_SHARE = 0.5


class RewardModel:
    def __init__(self, name: str, remote_code: bool, device: str) -> None:
        key, _, task = key_for("infer", "classifier").partition("=")
        job, commits = unflatten({"model.name": name, "model.remote_code": remote_code, key: task}), Commits()
        job = with_model_format(job, "infer", (), pinned_by(commits))
        source = open_source(job, commits)
        classifier = source.classifier
        if not classifier or len(classifier.labels) != 1 or classifier.pooling != "last":
            raise JobError(f"{name} is no reward model, which is a sequence classifier with one output.")
        source.become(classifier)
        self._encoder = encoder_for(job, source, "infer", datetime.date.today())
        self._shape = next(it for it in Shape.candidates(job.data, "text") if len(it.templates) == 2)
        model = model_class(source.config).from_pretrained(
            source.repo.location(), config=source.config, dtype="auto", **source.repo.options
        )
        if source.adapter:
            repo = source.given_repo
            model = peft.PeftModel.from_pretrained(model, repo.location(), torch_device="cpu", **repo.options)
        on_gpu = device != "cpu" and torch.cuda.is_available()
        on_gpu = on_gpu and model.get_memory_footprint() < _MOST_GPU_SHARE * torch.cuda.mem_get_info()[0]
        self._model = (model.cuda() if on_gpu else model.float()).eval()
        self._max_positions = source.max_positions
        print(f"The reward model {name} runs on {self._model.device.type}.")

    @torch.inference_mode()
    def score(self, answers: list[Answer]) -> list[float]:
        """One at a time, so that no reward depends on its batch."""
        rewards = []
        for row, tokens, *_ in self._encoder.encode(map(_as_row, answers), self._shape):
            if self._max_positions and len(tokens) > self._max_positions:
                raise JobError(f"{row.place} has {len(tokens):,} tokens, over its {self._max_positions:,}.")
            ids = torch.from_numpy(tokens).long()[None].to(self._model.device)
            rewards.append(self._model(input_ids=ids, use_cache=False).logits.item())
        return rewards


def _as_row(answer: Answer) -> Row:
    cells: dict[str, Any] = answer.question.with_completion(answer.completion)
    if answer.environment is not None:
        # Of an episode, it judges the last message, and its template may know no tools.
        cells.pop("tools", None)
    return answer.question.row._replace(cells=cells, is_padded=False)
