"""A second model in a job: a task's frozen model on the same ranks, or one that only tokenizes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jinja2

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Feed
from stagerun.models.weights.opening import open_source
from stagerun.models.weights.source import ModelSource
from stagerun.preflight.tokenizers import require_same_tokens
from stagerun.runtime.backends.base import LoadedModel, UserCode
from stagerun.runtime.backends.pinning import PinnedWeights
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.sizing import longest_in_training
from stagerun.runtime.open_data import context_length
from stagerun.spec.job import KEYS, Job
from stagerun.spec.model_format import pinned_by, with_model_format
from stagerun.spec.reference_model import reference_job, with_reference_keys
from stagerun.storage.digests import short_hash
from stagerun.telemetry.console import Console

if TYPE_CHECKING:
    from stagerun.runtime.backends.transformers_model import TransformersBackend

_CHAT = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]


class FrozenModel:
    """Its methods are collectives."""

    def __init__(self, policy: "TransformersBackend") -> None:
        self._policy, self._key = policy, policy.job.task("train").reference_key
        with self._named_in_errors():
            self.source = open_source(reference_job(policy.job), policy.commits)
        require_same_tokenizer(self._key, policy.source, self.source)
        self._placed: tuple[TransformersBackend, Placement] | None = None

    def digests(self) -> dict[str, str]:
        source, policy = self.source, self._policy
        weights = PinnedWeights(source, policy.mesh, policy.job.data.cache_folder()).digest
        return {
            "reference": short_hash([source.digest, source.repo.commit]),
            "reference_weights": str(weights),
        }

    def place(self, feed: Feed, beside: float = 0) -> Sequence[float]:
        """`beside` is the state of a model that will share the ranks. Returns this one's bytes on each."""
        policy = self._policy
        require_positions(self._key, self.source, policy.source, feed)
        if policy.source.exported_format and policy.source.exported_format.chat:
            warn_of_other_template(policy.source, self.source, policy.console)
        job = frozen_job(policy.job, self.source, policy.mesh.size, policy.mesh.pipeline_size)
        if job.model.name != policy.job.model.name:
            # It scores this job's tokens, so of its own format only model.quantize applies.
            is_chosen = "model.quantize" in _keys_of(policy.job) and job.model.quantize != "none"
            given = KEYS.keys() - (set() if is_chosen else {"model.quantize"})
            job = with_model_format(job, "infer", given, pinned_by(policy.commits))
        mesh = policy.mesh.with_own_layout(job.parallel.pp or policy.mesh.size)
        with self._named_in_errors():
            other = type(policy)(
                job, mesh, "infer", policy.console, UserCode(), policy.commits, policy.began_with
            )
            if policy.has_images:
                other.use_images_as(policy.source)
            # Taken now, so that a change during loading shows.
            other.weights_digest()
            self._placed = other, other.place(feed, beside=beside)
        return self._placed[1].used

    def load(self, feed: Feed) -> LoadedModel:
        if not self._placed:
            self.place(feed)
        assert self._placed
        (other, placement), self._placed = self._placed, None
        return other.load(placement, feed)

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            raise JobError(with_reference_keys(str(error), self._policy.job)) from None


def frozen_job(job: Job, source: ModelSource, ranks: int, stages: int) -> Job:
    """The inference job of the frozen model in `source`. `stages` are those of the model that trains."""
    other = reference_job(job)
    if "parallel.pp" not in _keys_of(job):
        return other.with_keys({"parallel.pp": stages})
    depth = getattr(source.config.get_text_config(), "num_hidden_layers", ranks)
    return other if ranks <= depth else other.with_keys({"parallel.pp": other.parallel.stages(ranks, depth)})


def require_same_tokenizer(key: str, own: ModelSource, other: ModelSource) -> None:
    require_same_tokens(key, own.name, own.tokenizer.get_vocab(), other.name, other.tokenizer.get_vocab())


def require_positions(key: str, reader: ModelSource, writer: ModelSource, feed: Feed) -> None:
    """The rows were fitted to `writer`. Beyond the positions that it was made for, a model gives nonsense."""
    most, fitted = (
        it.max_positions or context_length(it.config.get_text_config()) for it in (reader, writer)
    )
    if most < fitted and most < (longest := longest_in_training(feed)):
        raise JobError(
            f"{key}: {reader.name} has {most:,} positions, and a row takes {longest:,}. "
            "Lower data.micro_tokens, and set data.overlong."
        )


def warn_of_other_template(writer: ModelSource, reader: ModelSource, console: Console) -> None:
    """Templates of one family differ in ways that no plain chat shows, so their output is compared."""
    written, expected = _rendered(writer), _rendered(reader)
    if written != expected:
        own = f"it would write {expected!r:.300}" if expected else "it has none"
        console.say(
            f"Warning: {reader.name} reads chats in the template of {writer.name}, {written!r:.300}, "
            f"and {own}. To give both its own, set data.chat_template."
        )


def _rendered(source: ModelSource) -> str | None:
    with contextlib.suppress(ValueError, TypeError, jinja2.TemplateError):
        return source.tokenizer.apply_chat_template(_CHAT, tokenize=False)
    return None


def _keys_of(job: Job) -> set[str]:
    reference = job.task("train").reference()
    return set(reference.keys) if reference else set()
