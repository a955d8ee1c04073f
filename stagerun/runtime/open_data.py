"""Opens a job's data with its model's tokenizer. The loops and `stagerun data` share this."""

import contextlib
import datetime
import time
from collections.abc import Callable, Mapping
from typing import Any

from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.fit import Fit
from stagerun.data.feeds import Opener
from stagerun.data.images.processor import FoundImages
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.row_format import RowFormat
from stagerun.models.weights.source import ModelSource
from stagerun.models.wrappers import has_vision_tower
from stagerun.spec.job import Job, Kind
from stagerun.spec.model_format import ModelFormat
from stagerun.telemetry.console import Console

Parts = Mapping[str, Callable[..., Any]]
_BAR_WIDTH = 20
_ANY_LENGTH = 2**29
_NAMED_REWARD, _UNNAMED_REWARD = ("reward",), ("LABEL_0",)


def open_feeds(
    job: Job,
    source: ModelSource,
    training: bool,
    console: Console,
    today: datetime.date,
    parts: Parts,
) -> tuple[Feed, Feed | None]:
    """If a row has an image, the source gets its processor."""
    if not source.processor:
        with contextlib.suppress(FoundImages):
            return _open(job, source, training, console, today, parts)
        source.use_images(job.data.image_pixels)
    return _open(job, source, training, console, today, parts)


def _open(
    job: Job, source: ModelSource, training: bool, console: Console, today: datetime.date, parts: Parts
) -> tuple[Feed, Feed | None]:
    kind: Kind = "train" if training else "infer"
    row_format, encoder = job.task(kind).row_format(), encoder_for(job, source, kind, today)
    fit = _fit(row_format, training, source, encoder.tokenizing.around)
    # Whichever rank gets to the cache first does the work, so it need not be the one that leads.
    own_console, start = Console(speaks=True), time.monotonic()

    def progress(rows: int, share: float) -> None:
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        left = (time.monotonic() - start) * (1 - share) / max(share, 1e-6)
        own_console.progress(f"tokenizing [{bar}] {rows:,} rows", left)

    packing, extras = Packing.of(job.packing, parts), row_format.extras(kind, has_vision_tower(source.config))
    opener = Opener(job, row_format, encoder, extras, fit, packing, console.say, progress, source.format)
    feeds = opener.feeds(training)
    if training:
        source.exported_format = ModelFormat.of(job, opener.are_chats)
    return feeds


def encoder_for(job: Job, source: ModelSource, kind: Kind, today: datetime.date) -> Encoder:
    row_format, vocabulary = job.task(kind).row_format(), source.config.get_text_config().vocab_size
    as_in_training = kind == "train" or row_format.tokenizes_as_training
    end_token = source.end_token if as_in_training and row_format.needs == "labels" else None
    ends_plain_texts = True
    if source.classifier and kind == "infer" and row_format.needs == "text":
        ends_completions, ends_plain_texts = _ends_for_head(source.classifier.labels, source.format)
        end_token = source.tokenizer.eos_token_id if ends_completions else None
    common = (source.tokenizer, vocabulary, end_token, source.end_tokens, today, job.data)
    return row_format.encoder(
        *common,
        row_format.needs,
        source.input_prefix,
        ends_plain_texts,
        source.processor,
        row_format.task.tool_schemas(),
    )


def _ends_for_head(labels: tuple[str, ...], recorded: ModelFormat | None) -> tuple[bool, bool]:
    """Whether completions get an end token, as they do in a reward model's training, and plain texts too."""
    if recorded and recorded.head_input:
        return recorded.head_input == "with_end_token", True
    # A model with one unnamed output may also be a plain regression.
    return labels in (_NAMED_REWARD, _UNNAMED_REWARD), labels != _UNNAMED_REWARD


def _fit(
    row_format: RowFormat, training: bool, source: ModelSource, ends: tuple[list[int], list[int]]
) -> Fit:
    job = row_format.job
    overlong, (limit, advice) = job.data.overlong, row_format.row_budget()
    # A prompt must leave room for a completion.
    room = int(row_format.needs == "prompt")
    context = context_length(source.config.get_text_config())
    if overlong == "auto":
        limit = max(limit, context - room)
        advice += " beyond the positions that the model was made for"
    if source.max_positions and source.max_positions - room <= limit:
        limit, advice = source.max_positions - room, "choose a model with more positions"
    if most := source.max_input_tokens:
        limit = min(most, source.max_positions or most) if overlong == "auto" else min(most, limit)
        overlong = "truncate" if overlong == "auto" else overlong
    # The results of a user's own task may not add up over pieces.
    splits_texts = row_format.may_split and (training or not job.code.task)
    cuts_start = bool(source.max_input_tokens) and source.tokenizer.truncation_side == "left"
    needs_labels = row_format.needs == "labels"
    return row_format.fit(Fit(limit, overlong, needs_labels, advice, ends, splits_texts, cuts_start, context))


def context_length(config: Any) -> int:
    """The positions that a model was made for. A recurrent one states none."""
    stated = getattr(config, "max_position_embeddings", None) or _ANY_LENGTH
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "dynamic"):
        return stated
    # Users turn these on in a config, and leave max_position_embeddings as it was.
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))
