"""Opens a job's data with its model's tokenizer. The loops and `stagerun data` share this."""

import datetime
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from stagerun.data.encode.encoder import VERSION, Encoder
from stagerun.data.encode.fit import Fit
from stagerun.data.encode.pairs import PairEncoder, PairFit
from stagerun.data.feeds import Opener
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.read.extras import ExtraColumns
from stagerun.models.weights.source import ModelSource
from stagerun.models.wrappers import is_wrapper
from stagerun.spec.job import Job, Kind
from stagerun.store.record import MODEL_RULES
from stagerun.telemetry.console import Console

Parts = Mapping[str, Callable[..., Any]]
_BAR_WIDTH = 20


def open_feeds(
    job: Job,
    source: ModelSource,
    training: bool,
    console: Console,
    today: datetime.date,
    parts: Parts,
    tokenizing: int = VERSION,
    model_rules: int = MODEL_RULES,
) -> tuple[Feed, Feed | None]:
    """`tokenizing` is the version of the rules that give a row its tokens."""
    data = job.data
    vocabulary = source.config.get_text_config().vocab_size
    kind: Kind = "train" if training else "infer"
    purpose = job.purpose(kind)
    end_token = source.end_token if training and purpose in ("predict", "compare") else None
    refuses_media = is_wrapper(source.config) and model_rules > 1
    common = (source.tokenizer, vocabulary, end_token, source.end_tokens, today, data)
    encoder = Encoder(*common, purpose, refuses_media)
    # A prompt must leave room for a reply.
    positions = source.max_positions and source.max_positions - (purpose == "continue")
    fit = Fit(data.micro_tokens, str(data.overlong), purpose)
    if job.reinforces(kind):
        advice = "raise data.micro_tokens, which must hold a prompt and infer.max_new_tokens"
        fit = replace(fit, limit=data.micro_tokens - job.infer.max_new_tokens, advice=advice)
    if positions and positions <= fit.limit:
        fit = replace(fit, limit=positions, advice="choose a model with more positions")
    if purpose == "compare":
        encoder = PairEncoder(*common, "predict", refuses_media)
        fit = PairFit(fit.limit, fit.overlong, purpose, fit.advice, budget=data.micro_tokens)
    # Whichever rank gets to the cache first does the work, so it need not be the one that leads.
    own_console, start = Console(speaks=True), time.monotonic()

    def progress(rows: int, share: float) -> None:
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        left = (time.monotonic() - start) * (1 - share) / max(share, 1e-6)
        own_console.progress(f"tokenizing [{bar}] {rows:,} rows", left)

    rules = encoder.version_1() if tokenizing == 1 else encoder
    packing, extras = Packing.of(job.packing, parts), ExtraColumns.of(job, kind)
    return Opener(job, rules, extras, fit, packing, console.say, progress).feeds(training)
