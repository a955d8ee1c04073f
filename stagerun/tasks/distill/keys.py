"""The keys distill.*."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from stagerun.spec.key_rules import (
    COMMA_LIST,
    FIXED_IN_TRAINING,
    FREE,
    NAMES_INPUTS,
    NOTICE,
    SAME_CONTENT,
    OnResume,
    Section,
)

_OF_THE_PASS = OnResume(train="notice", infer="fixed")


class PassKeys(Section):
    top_k: Annotated[int, _OF_THE_PASS] = Field(default=32, ge=1, le=2**20)
    """For distillation: how many of the teacher's likeliest tokens count one by one. The rest are pooled."""
    temperature: Annotated[PositiveFloat, _OF_THE_PASS] = 1.0
    """The logits of the teacher and the student are divided by this. Above 1, it softens both."""


class InferKeys(PassKeys):
    student: Annotated[str | None, SAME_CONTENT, NAMES_INPUTS] = None
    """For infer.task=distill: the model whose chat template and end token the rows get. Default: --model."""


class TrainKeys(PassKeys):
    teacher: Annotated[str | None, SAME_CONTENT, NAMES_INPUTS] = None
    """For train.task=distill: the teacher's hub name or folder. It must have the student's tokenizer."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The branch, tag or commit of a teacher on the hub. Default: main."""
    quantize: Annotated[Literal["none", "nf4", "int8"], FIXED_IN_TRAINING] = "none"
    """Like model.quantize, for the teacher. One that is stored quantized needs no key."""
    pp: Annotated[PositiveInt | None, FREE] = None
    """Like parallel.pp, for the teacher."""
    teacher_pass: Annotated[str | None, NOTICE, COMMA_LIST, NAMES_INPUTS] = None
    """Run folders that hold a teacher's pass over these rows: of infer.task=distill, or of a student."""
    label_weight: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """The weight of the usual cross entropy on the rows' own tokens, which is added to the KL divergence."""
    on_policy: Annotated[bool, FIXED_IN_TRAINING] = False
    """The student samples completions of prompts, and the teacher scores them. Both stay in memory."""
