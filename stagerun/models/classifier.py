"""A model with a pooled head, as transformers' classes for sequence classification have it."""

import copy
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from stagerun.common.errors import JobError, require_version
from stagerun.data.encode.labels import is_integer
from stagerun.models.wrappers import language_class

HEAD = "score.weight"
FILE = "classifier.json"
"""Holds the labels beside an adapter, which has no config.json."""
VERSION = 1
MULTI_LABEL, REGRESSION = "multi_label_classification", "regression"
_SUFFIX = "ForSequenceClassification"


@dataclass(frozen=True)
class Classifier:
    labels: tuple[str, ...]
    pooling: str = "last"
    pad_token: int | None = None
    """transformers pools at the last token that is not padding."""
    problem_type: str | None = None
    """MULTI_LABEL, REGRESSION, or None for one class a row."""

    @classmethod
    def in_config(cls, config: Any) -> Self | None:
        return cls.described_by(config) if wants_head(config) else None

    @classmethod
    def described_by(cls, config: Any) -> Self:
        labels = tuple(str(config.id2label[number]) for number in range(config.num_labels))
        pooling, pad_token = (
            getattr(config, "stagerun_pooling", "last"),
            config.get_text_config().pad_token_id,
        )
        if config.problem_type not in (None, "single_label_classification", MULTI_LABEL, REGRESSION):
            raise JobError(f"The classifier has the unknown problem_type {config.problem_type!r}.")
        problem_type = config.problem_type if config.problem_type in (MULTI_LABEL, REGRESSION) else None
        return cls(labels, pooling, pad_token, problem_type)

    @classmethod
    def unnamed(cls, count: int, config: Any) -> Self:
        """With transformers' default labels: LABEL_0, LABEL_1, and so on."""
        labels = tuple(f"LABEL_{number}" for number in range(count))
        return cls(labels, pad_token=getattr(config.get_text_config(), "pad_token_id", None))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        require_version(saved["version"], VERSION, "The classifier")
        return cls(tuple(saved["labels"]), saved["pooling"], saved["pad_token"], saved.get("problem_type"))

    @property
    def answers(self) -> list[Any]:
        """The labels as a result gives them: integers and booleans keep their type."""
        typed = all(map(is_integer, self.labels)) or set(self.labels) == {"true", "false"}
        return list(map(json.loads, self.labels)) if typed else list(self.labels)

    @property
    def is_multi_label(self) -> bool:
        return self.problem_type == MULTI_LABEL

    @property
    def has_separate_outputs(self) -> bool:
        """Whether each output gets a sigmoid, or is one of several values of a regression."""
        return self.is_multi_label or (self.problem_type == REGRESSION and len(self.labels) > 1)

    def has_classes(self, names: tuple[str, ...]) -> bool:
        """transformers calls a class that has no name LABEL_0, and so on."""
        return names in (self.labels, tuple(label.removeprefix("LABEL_") for label in self.labels))

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(self.to_json(), indent=2))

    def configured(self, language_config: Any) -> Any:
        config = copy.deepcopy(language_config)
        config.architectures = [model_class(config).__name__]
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {label: number for number, label in enumerate(self.labels)}
        config.get_text_config().pad_token_id = self.pad_token
        config.stagerun_pooling, config.problem_type = self.pooling, self.problem_type
        return config

    def caveats(self, config: Any) -> list[str]:
        """The reasons, if any, why plain transformers cannot give the same answers from the export."""
        found = []
        if self.pooling != "last":
            found.append(
                f"transformers pools the last token, and this classifier takes the {self.pooling}. "
                "The export says so, and pipeline_infer follows it. "
                "AutoModelForSequenceClassification will give other answers."
            )
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            found.append(
                f"transformers has no classifier for {config.model_type}. "
                f"pipeline_infer runs the export, and AutoModel opens all of it but {HEAD}."
            )
        return found


def wants_head(config: Any) -> bool:
    return any(name.endswith(_SUFFIX) for name in config.architectures or ())


def model_class(config: Any) -> Any:
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    if not (language := language_class(config)):
        raise JobError(
            f"A {config.model_type} model, which brings its own code, cannot be made a classifier."
        )
    base = next(each for each in language.__mro__[1:] if issubclass(each, PreTrainedModel))
    name = language.__name__.removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration") + _SUFFIX
    return type(name, (GenericForSequenceClassification, base), {"__module__": language.__module__})
