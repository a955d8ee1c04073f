"""The keys train.*."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stagerun.spec.key_rules import COMMA_LIST, FIXED_IN_TRAINING, NOTICE, REPACKS, OnResume, Section
from stagerun.spec.lists import Betas
from stagerun.tasks.registry import TrainTaskKey, task_keys

# A whole number stays an integer, so that it is shown and stored as it was typed.
_Epochs = Annotated[PositiveInt | PositiveFloat, AfterValidator(lambda it: int(it) if it == int(it) else it)]


class Goal(NamedTuple):
    """What train.best asks for."""

    metric: str
    minimizes: bool

    @classmethod
    def of(cls, key: str) -> "Goal":
        way, _, metric = key.strip().partition(":")
        if way in ("min", "max") and metric:
            return cls(metric.strip(), way == "min")
        return cls(key.strip(), "loss" in key.strip().split("_"))


class _TrainKeys(Section):
    microbatches: Annotated[int, REPACKS] = Field(default=8, ge=1, le=2**16)
    """Packs per optimizer step, summed over replicas. At most 65,536. If unset, small data sets get fewer."""
    steps: Annotated[PositiveInt | None, NOTICE] = None
    """The total number of optimizer steps. If set, it overrides train.epochs."""
    epochs: Annotated[_Epochs, NOTICE] = 1
    """Passes over the data, such as 3 or 0.5. If it and the batch size are unset, small data gets up to 3."""
    seed: Annotated[int, OnResume(train="fixed", infer="notice")] = Field(default=0, ge=0, lt=2**32)
    """The random seed for the order of the rows, dropout and random weights."""
    eval_every: Annotated[NonNegativeInt | Literal["epoch"], NOTICE] = 0
    """Steps between evaluations, or epoch. 0 means only at the end, or about ten times with train.best."""
    eval_first: Annotated[bool, NOTICE] = False
    """Also evaluate before the first step, as step 0."""
    eval_samples: Annotated[NonNegativeInt, NOTICE] = 0
    """At each evaluation, show completions of this many held-out rows. The infer.* keys control sampling."""
    eval_metric: Annotated[str | None, NOTICE] = None
    """Scores a completion of each held-out row. It takes any one of what rl.rewards takes."""
    eval_metric_rows: Annotated[PositiveInt | None, NOTICE] = None
    """Compute train.eval_metric on only the first this many rows of each held-out set. Default: all."""
    best: Annotated[str | None, NOTICE] = None
    """Keep and export the checkpoint that is best by this metric, such as eval_loss or min:eval_errors."""
    patience: Annotated[PositiveInt | None, NOTICE] = None
    """Early stopping: finish after this many evaluations in a row that do not beat the best."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "sgd", "muon"], FIXED_IN_TRAINING] = "adamw"
    """adamw_8bit needs bitsandbytes. muon updates the layers' matrices, and uses AdamW for the rest."""
    betas: Annotated[Betas, NOTICE, COMMA_LIST] = "0.9,0.999"
    """AdamW's beta1 and beta2, the decay rates of its two moments."""
    epsilon: Annotated[PositiveFloat, NOTICE] = 1e-8
    """AdamW's epsilon, which it adds to its denominator."""
    momentum: Annotated[float | None, FIXED_IN_TRAINING] = Field(default=None, ge=0, lt=1)
    """The momentum of sgd or muon. Default: 0 for sgd, and 0.95 for muon."""
    lr: Annotated[NonNegativeFloat | None, NOTICE] = None
    """The peak learning rate. The default depends on the task: 2e-5 for SFT, or 2e-4 with LoRA."""
    lr_schedule: Annotated[Literal["constant", "linear", "cosine", "wsd"], NOTICE] = "cosine"
    """How the learning rate decays after warm-up. wsd holds it, then decays linearly over the last fifth."""
    min_lr: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """The learning rate that the schedule decays towards."""
    warmup_steps: Annotated[NonNegativeInt, NOTICE] = 0
    """The number of warm-up steps, over which the learning rate rises to its peak."""
    warmup_ratio: Annotated[float, NOTICE] = Field(default=0.0, ge=0, lt=1)
    """The warm-up as a fraction of all steps, rounded up."""
    weight_decay: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """Weight decay. It applies to matrices, and not to biases or norms."""
    clip: Annotated[NonNegativeFloat, NOTICE] = 1.0
    """Gradient clipping: the maximum gradient norm of the whole model. 0 is off."""
    router_loss: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """The weight of the auxiliary load-balancing loss for a mixture of experts."""
    indexer_loss: Annotated[NonNegativeFloat, NOTICE] = 1.0
    """The weight of the loss that trains the indexer of a model with sparse attention."""
    indexer_warmup_steps: Annotated[NonNegativeInt, NOTICE] = 0
    """The number of initial steps in which attention is dense and only the indexer trains."""
    indexer_warmup_lr: Annotated[NonNegativeFloat, NOTICE] = 1e-3
    """The constant learning rate of the indexer's warm-up. train.lr_schedule begins after it."""
    nonfinite: Annotated[Literal["stop", "skip"], NOTICE] = "stop"
    """What to do when a step's loss or gradient is NaN or infinite. That step never updates the weights."""
    peak_tflops: Annotated[PositiveFloat | None, NOTICE] = None
    """A rank's peak TFLOP/s, for the metric mfu. Default: known for A100, H100, H200 and L40S in bf16."""
    deterministic: Annotated[bool, NOTICE] = False
    """Bit-exact but slower: only deterministic GPU kernels and, in inference, fixed shares for replicas."""

    @property
    def moment_bytes(self) -> float:
        """Of the optimizer's state, for each parameter that trains. Muon's leaves the tables to AdamW."""
        return {"adamw": 8, "adamw_8bit": 2.2, "muon": 4.5, "sgd": 4 if self.momentum else 0}[self.optimizer]


class Train(*task_keys("train"), _TrainKeys, TrainTaskKey):  # type: ignore[misc]
    """With the keys that tasks bring."""
