"""Opens a job's data with its model's tokenizer. The loops and `stagerun data` share this."""

import datetime
import time
from collections.abc import Callable, Mapping
from typing import Any

from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.fit import Fit, ListFit
from stagerun.data.feeds import Opener
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.read.extras import ExtraColumns
from stagerun.models.weights.source import ModelSource
from stagerun.spec.job import Job, Kind
from stagerun.spec.model_format import ModelFormat
from stagerun.tasks.preference.encoding import PairEncoder, PairFit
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
    data = job.data
    vocabulary = source.config.get_text_config().vocab_size
    kind: Kind = "train" if training else "infer"
    purpose = job.purpose(kind)
    end_token = source.end_token if training and purpose in ("predict", "compare") else None
    ends_plain_texts = True
    if source.classifier and not training and purpose == "pool":
        ends_completions, ends_plain_texts = _ends_for_head(source.classifier.labels, source.format)
        end_token = source.tokenizer.eos_token_id if ends_completions else None
    common = (source.tokenizer, vocabulary, end_token, source.end_tokens, today, data)
    encoder = Encoder(*common, purpose, source.input_prefix, ends_plain_texts)
    if purpose == "compare":
        encoder = PairEncoder(*common, "predict")
    fit = _fit(job, kind, source, encoder.special_ends)
    # Whichever rank gets to the cache first does the work, so it need not be the one that leads.
    own_console, start = Console(speaks=True), time.monotonic()

    def progress(rows: int, share: float) -> None:
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        left = (time.monotonic() - start) * (1 - share) / max(share, 1e-6)
        own_console.progress(f"tokenizing [{bar}] {rows:,} rows", left)

    packing, extras = Packing.of(job.packing, parts), ExtraColumns.of(job, kind)
    opener = Opener(job, encoder, extras, fit, packing, console.say, progress, source.format)
    feeds = opener.feeds(training)
    if training:
        source.exported_format = ModelFormat.of(job, opener.are_chats)
    return feeds


def _ends_for_head(labels: tuple[str, ...], recorded: ModelFormat | None) -> tuple[bool, bool]:
    """Whether completions get an end token, as they do in a reward model's training, and plain texts too."""
    if recorded and recorded.head_input:
        return recorded.head_input == "with_end_token", True
    # A model with one unnamed output may also be a plain regression.
    return labels in (_NAMED_REWARD, _UNNAMED_REWARD), labels != _UNNAMED_REWARD


def _fit(job: Job, kind: Kind, source: ModelSource, ends: tuple[tuple[int, ...], tuple[int, ...]]) -> Fit:
    data, purpose = job.data, job.purpose(kind)
    overlong, limit, advice = data.overlong, data.micro_tokens, "raise data.micro_tokens"
    if job.reinforces(kind):
        limit -= job.infer.max_new_tokens
        advice += ", which must hold a prompt and infer.max_new_tokens"
    # A prompt must leave room for a reply.
    room = int(purpose == "continue")
    if overlong == "auto":
        limit = max(limit, _context_length(source.config.get_text_config()) - room)
        advice += " beyond the positions that the model was made for"
    if source.max_positions and source.max_positions - room <= limit:
        limit, advice = source.max_positions - room, "choose a model with more positions"
    if most := source.max_input_tokens:
        limit = min(most, source.max_positions or most) if overlong == "auto" else min(most, limit)
        overlong = "truncate" if overlong == "auto" else overlong
    if purpose == "compare":
        budget = 2 * limit + 1 if data.overlong == "auto" else data.micro_tokens
        return PairFit(limit, overlong, purpose, advice, ends, budget=budget)
    if purpose == "pool":
        cuts_start = bool(source.max_input_tokens) and source.tokenizer.truncation_side == "left"
        return ListFit(limit, overlong, purpose, advice, ends, cuts_start=cuts_start)
    # The results of a user's own task may not add up over pieces.
    return Fit(limit, overlong, purpose, advice, ends, splits_texts=kind == "train" or not job.code.task)


def _context_length(config: Any) -> int:
    """The positions that a model was made for. A recurrent one states none."""
    stated = getattr(config, "max_position_embeddings", None) or _ANY_LENGTH
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "dynamic"):
        return stated
    # Users turn these on in a config, and leave max_position_embeddings as it was.
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))
