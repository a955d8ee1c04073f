"""Opens data in this process, as a job would."""

import datetime
import functools

from ranks import overrides

from stagerun.models.weights.source import ModelSource
from stagerun.runtime.open_data import open_feeds
from stagerun.spec.load import load_job
from stagerun.telemetry.console import Console

TODAY = datetime.date(2026, 1, 2)
source = functools.cache(ModelSource)


def feeds(model, data, kind="train", parts=None, today=TODAY, **keys):
    job = load_job(kind, overrides(keys), model=str(model), data=str(data))
    origin = source(job.model.name, job.data.chat_template)
    return open_feeds(job, origin, kind == "train", Console(speaks=True), today, parts or {})


def feed(*args, **keys):
    return feeds(*args, **keys)[0]


def in_mode(keys, mode):
    """Only a stream has a shuffle buffer."""
    both = keys | mode
    return {key: it for key, it in both.items() if key != "data__shuffle_rows" or both.get("data__streaming")}


def samples(opened):
    """In the order of the files."""
    epoch = opened.rows.epoch(0, None)
    return [sample for pieces in iter(epoch.read, None) for sample in pieces]


def labelled_runs(model, sample):
    """The text of each stretch of labelled tokens."""
    runs = []
    for index in sample.labelled.nonzero()[0]:
        if not sample.labelled[index - 1]:
            runs.append([])
        runs[-1].append(sample.tokens[index])
    return [source(str(model), None).tokenizer.decode(run) for run in runs]


def texts(model, data, **keys):
    """Each row's whole text and its labelled part, as the model gets them."""
    decode = source(str(model), None).tokenizer.decode
    return [(decode(s.tokens), decode(s.tokens[s.labelled])) for s in samples(feed(model, data, **keys))]


def listed(batches):
    return [
        [(p.tokens.tolist(), p.labelled.tolist(), p.lengths, p.rows) for p in batch.packs]
        for batch in batches
    ]
