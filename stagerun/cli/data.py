"""`stagerun data`: what a job would train on, without loading any weight."""

import datetime
import functools
import itertools
import os
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.encode.fit import holds_list
from stagerun.data.images import files
from stagerun.data.images.image import Image, with_runs_counted
from stagerun.data.mix import Mix
from stagerun.data.pack.batches import Feed
from stagerun.data.read.provided import with_provided_rows
from stagerun.data.samples import Sample
from stagerun.data.stream import Stream
from stagerun.models.classifier import Classifier
from stagerun.models.weights.opening import open_source
from stagerun.runtime.backends.heads import Heads
from stagerun.runtime.backends.outline import with_keys_of
from stagerun.runtime.default_keys import chosen_keys, describe_chosen, feed_with, with_keys
from stagerun.runtime.open_data import open_feeds
from stagerun.spec.job import Job
from stagerun.spec.origin import with_model_behind_checkpoint
from stagerun.telemetry.console import Console, printable
from stagerun.user_code.lookup import find

_PERCENTILES = {"least": 0, "10%": 10, "median": 50, "90%": 90, "99%": 99, "most": 100}
_STREAM_STEPS = 20
_TEXTS_SHOWN = 5
_CHARACTERS_SHOWN = 600


def describe(job: Job, training: bool, shown: int, has_value: Collection[str] = ()) -> None:
    """`has_value` are the keys that the command or its stored run has set, which are not chosen anew."""
    if job.code.model:
        raise JobError("stagerun data shows tokens, and code.model takes rows as they are.")
    # The workers find a user's parts of packing in the current folder.
    sys.path.insert(0, os.getcwd())
    job = with_model_behind_checkpoint(job)
    source = open_source(job)
    job = with_keys_of(source, job, training)
    if job.code.data:
        job = with_provided_rows(job, find("code.data", job.code.data), training)
    console = Console(speaks=True)
    heads = Heads(job, "train" if training else "infer", source, console)
    feed, held_out = open_feeds(job, source, training, console, datetime.date.today(), {})
    feed = heads.labelled(feed)
    if held_out:
        heads.labelled(held_out, held_out=True)
    feed.format.check_feeds(filter(None, (feed, held_out)))
    for name, own in feed.sets().items():
        if name:
            print(f"\nThe set {name}:")
        _describe_rows(own, source.tokenizer, heads.classifier, shown)
    if training and (chosen := chosen_keys(job, feed, has_value)):
        print(describe_chosen(chosen))
        job, feed = with_keys(job, chosen), feed_with(feed, chosen)
    if feed.rows_per_step:
        print(f"Steps in an epoch: {feed.count_batches(1, None, 1):,}, of {feed.rows_per_step} prompts each")
    elif feed.format.needs != "prompt":
        _describe_packs(feed, job, training)


def _describe_rows(feed: Feed, tokenizer: Any, classifier: Classifier | None, shown: int) -> None:
    rows, has_labels = feed.rows, feed.format.needs == "labels"
    assert not isinstance(rows, Mix)
    if isinstance(rows, Stream):
        first, lengths = rows.head[:shown], np.array(list(map(len, rows.head)))
    else:
        used = rows.rows()
        first, lengths = [rows[int(row)] for row in used[:shown]], rows.stored.index["length"][used]
    for sample in first:
        print("\n{}, line {}:".format(*rows.place(sample.row)), f"{len(sample):,} tokens")
        is_list = holds_list(sample)
        fitted = rows.fit.pieces(sample)[: _TEXTS_SHOWN if is_list else 2]
        pieces = [feed.format.show(it, lambda doc: _marked(doc, tokenizer, has_labels)) for it in fitted]
        between = "\n(next text)\n" if is_list else "\n(next piece)\n"
        print(between.join(pieces) or f"(left out: {_why_left_out(rows, sample)})")
        for image in sample.images:
            print(_described(image))
        for name, value in sample.fields.items():
            print(f"Field {name!r}: {value:g}")
        if sample.group is not None:
            print(f"In the group that begins at line {rows.place(sample.group)[1]}")
        if classifier and feed.classes is not None:
            print(f"Class: {classifier.labels[feed.classes[sample.row]]}")
    print()
    if has_labels:
        print(f"Tokens in ⟦brackets⟧ have labels: {rows.tally.labels / rows.tally.tokens:.1%} of all.")
    spread = [f"{name} {np.percentile(lengths, at, method='nearest'):,}" for name, at in _PERCENTILES.items()]
    print("Tokens in a row:", ", ".join(spread))


def _described(image: Image) -> str:
    source = image.source
    name = printable(source) if isinstance(source, str) else f"{len(source):,} bytes in the row"
    width, height = files.decoded(files.bytes_of(source) if isinstance(source, str) else source).size
    return f"Image: {name}, {width} by {height} pixels, {image.length:,} tokens from token {image.start:,} on"


def _why_left_out(rows: Corpus | Stream, sample: Sample) -> str:
    return rows.why_left_out(sample.row) if isinstance(rows, Corpus) else rows.fit.why_left_out(sample)


def _describe_packs(feed: Feed, job: Job, training: bool) -> None:
    is_stream, size, budget = job.data.streaming, job.train.microbatches, job.data.micro_tokens
    steps = packs = tokens = room = 0
    for batch in itertools.islice(feed.batches(size), _STREAM_STEPS if is_stream else None):
        steps, packs, tokens = steps + 1, packs + sum(map(bool, batch.packs)), tokens + batch.token_count
        room += sum(max(budget, len(pack)) for pack in batch.packs if pack)
    print(f"Packs: {packs:,} of {budget:,} tokens, {tokens / room:.2%} full")
    if is_stream and steps == _STREAM_STEPS:
        print(f"Those are of the first {steps} steps. A stream's length is unknown until it ends.")
    elif training:
        print(f"Steps in an epoch: {steps:,}, of {size} packs each")


def _marked(sample: Sample, tokenizer: Any, has_labels: bool) -> str:
    parts = []
    # SentencePiece drops the space that a text starts with, so each run is decoded after another token.
    lead = tokenizer("a", add_special_tokens=False)["input_ids"]
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for labelled, run in itertools.groupby(
        zip(sample.tokens.tolist(), sample.labelled & has_labels, strict=True), lambda it: it[1]
    ):
        text = decode(lead + [token for token, _ in run]).removeprefix(decode(lead))
        text = with_runs_counted(text) if sample.images else text
        if len(text) > _CHARACTERS_SHOWN:
            text = f"{text[: _CHARACTERS_SHOWN // 2]} […] {text[-_CHARACTERS_SHOWN // 2 :]}"
        text = printable(text)
        parts.append(f"⟦{text}⟧" if labelled else text)
    return "".join(parts)
