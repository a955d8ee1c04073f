"""What a job puts after the last layer: the model's own head, a pooling, or a pooling and a classifier."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.encode.labels import Labels
from stagerun.data.mix import interleaved
from stagerun.data.pack.batches import Feed
from stagerun.data.read.files import find_files
from stagerun.data.read.rows import Reader
from stagerun.data.read.shapes import open_rows
from stagerun.models.capture import callable_names
from stagerun.models.classifier import HEAD, Classifier
from stagerun.models.cut.skeleton import meta_model
from stagerun.models.embedding.embedder import Embedder
from stagerun.models.embedding.folder import MODULES, module_types, read_folder
from stagerun.models.seeds import seed_by
from stagerun.models.weights.source import ModelSource
from stagerun.spec.job import Job, Kind
from stagerun.spec.key_rules import split_list
from stagerun.tasks.registry import key_for
from stagerun.telemetry.console import Console


def make_classifier(source: ModelSource, classifier: Classifier) -> torch.Size:
    """Returns the shape of its head."""
    source.become(classifier)
    model = meta_model(source.config, torch.float32)
    beyond = [
        name for name, _ in model.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")
    ]
    if beyond != [HEAD]:
        raise JobError(
            f"transformers' classifier for {source.config.model_type} has the head {', '.join(beyond)}, and "
            f"only a plain {HEAD} is supported. Choose another model."
        )
    if source.tokenizer.pad_token_id is None:
        source.tokenizer.pad_token_id = classifier.pad_token
    return model.score.weight.shape


def _make_embedder(source: ModelSource, job: Job) -> Embedder:
    folder = read_folder(source.embedding_repo)
    source.embedder = embedder = Embedder(
        folder, job.infer, source.tokenizer, source.config.get_text_config()
    )
    source.input_prefix, source.max_input_tokens = embedder.prompt, embedder.max_tokens
    return embedder


class Heads:
    """It makes the source a classifier, if the job needs one."""

    def __init__(
        self, job: Job, kind: Kind, source: ModelSource, console: Console, own_task: bool = False
    ) -> None:
        self._own_task = own_task or bool(job.code.task)
        self._job, self._source, self._console = job, source, console
        self._labels: dict[tuple[Any, ...], Labels] = {}
        self.task = task = job.task(kind)
        task.source = source
        self.pooling: str | None = None
        if task.head == "pooled":
            task.embedder = _make_embedder(source, job)
            self.pooling = task.embedder.pooling
        elif task.head == "classifier":
            task.classifier = self._new() if kind == "train" else self._stored()
            self.pooling = task.classifier.pooling
        elif kind == "infer" and source.classifier:
            raise JobError(
                f"{job.model.name} is a classifier, and cannot {job.infer.task}. "
                f"Set {key_for('infer', 'classifier')}."
            )
        elif source.is_encoder and not self._own_task:
            raise JobError(
                f"{job.model.name} is an encoder: each token sees those after it, so it cannot predict them. "
                f"It runs with {key_for('infer', 'pooled')}."
            )

    @property
    def classifier(self) -> Classifier | None:
        return self.task.classifier

    def labelled(self, feed: Feed, held_out: bool = False) -> Feed:
        if not (self._labels and self.classifier):
            return feed
        names, sets = self.classifier.labels, [it.rows for it in feed.sets().values()]
        counts, found = np.zeros(len(names), np.int64), []
        for rows in sets:
            assert isinstance(rows, Corpus)
            found.append(self._labels_in(rows.reader).classes(names))
            counts += np.bincount(found[-1][rows.rows()], minlength=len(names))
        classes = interleaved(found)
        listed = ", ".join(f"{name} {count:,}" for name, count in zip(names, counts, strict=True))
        self._console.say(
            f"{'Held-out rows' if held_out else 'Rows'} of the {len(names):,} classes: {listed:.400}"
        )
        if not (held_out or counts.all()):
            self._console.say(
                f"Warning: no row is {names[counts.argmin()]!r}. A number counts the classes from 0."
            )
        return replace(feed, classes=classes)

    def running_modules(self, model: Any) -> list[str]:
        head = model.get_output_embeddings() if self.pooling else None
        return callable_names(named for named in model.named_modules() if named[1] is not head)

    def _stored(self) -> Classifier:
        classifier, asked = self._source.classifier, self.task.pooling()
        if not classifier:
            key = key_for("train", "classifier")
            raise JobError(f"{self._job.model.name} is no classifier. Train one with {key}.")
        if asked not in (None, classifier.pooling):
            raise JobError(
                f"{self._job.model.name} was trained to pool by {classifier.pooling}. Unset infer.pooling."
            )
        for module in module_types(self._source.embedding_repo)[1:]:
            raise JobError(
                f"The {MODULES} of {self._job.model.name} has {module}, which is not supported after a "
                "classifier. Run this model with sentence-transformers."
            )
        make_classifier(self._source, classifier)
        return classifier

    def _new(self) -> Classifier:
        job, source, earlier = self._job, self._source, self._source.classifier
        names = self._class_names()
        pooling = self.task.pooling() or (earlier.pooling if earlier else "last")
        pads = (source.tokenizer.pad_token_id, source.tokenizer.eos_token_id)
        classifier = Classifier(names, pooling, next((token for token in pads if token is not None), None))
        if earlier and earlier.has_classes(names) and not self.task.reads_classes():
            # Training on classes makes it a model of one class a row.
            classifier = replace(classifier, problem_type=earlier.problem_type)
        shape = make_classifier(source, classifier)
        if not (earlier and earlier.has_classes(names)):
            if earlier:
                self._console.say(f"Notice: {job.model.name} has other classes, so the head is new.")
            seed_by(torch.device("cpu"), job.train.seed, HEAD)
            source.given[HEAD] = torch.randn(shape) * shape[1] ** -0.5 * 0.1
        for caveat in classifier.caveats(source.config):
            self._console.say(f"Notice: {caveat}")
        return classifier

    def _class_names(self) -> tuple[str, ...]:
        job, earlier = self._job, self._source.classifier
        if self.task.output_name:
            return earlier.labels if earlier and len(earlier.labels) == 1 else (self.task.output_name,)
        if self._own_task and not self.task.reads_classes():
            return tuple(split_list(job.train.labels))
        listed = tuple(name.strip() for name in job.train.labels.split(",")) if job.train.labels else ()
        if listed and len(set(listed) - {""}) < max(2, len(listed)):
            raise JobError("train.labels must list two or more different classes, with commas between them.")
        readers = [open_rows(find_files(it.path, it).paths, it, "text")[0] for it in job.data.sets().values()]
        labels = Labels.joined(list(map(self._labels_in, readers)))
        if listed:
            return listed
        names = earlier.labels if earlier and set(labels.places) <= set(earlier.labels) else labels.names()
        if lone := labels.lone():
            self._console.say(f"Warning: only one row has the label {', '.join(lone[:5])}. Is that a class?")
        return names

    def _labels_in(self, reader: Reader) -> Labels:
        # With the stamps, so that the labels are those of the very rows that were tokenized.
        keys = reader.data
        files = (keys.label, keys.limit, *((file.name, file.stamp) for file in reader.data_files))
        if files not in self._labels:
            self._labels[files] = Labels.read(reader, keys.label)
        return self._labels[files]
