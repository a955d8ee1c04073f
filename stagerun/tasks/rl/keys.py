"""The keys rl.*, which are for train.task=grpo."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from stagerun.spec.key_rules import COMMA_LIST, FREE, NOTICE, REPACKS, Section
from stagerun.spec.lists import Weights


class RlKeys(Section):
    prompts: Annotated[int, REPACKS] = Field(default=8, ge=1, le=2**16)
    """For train.task=grpo, and for on-policy distillation: the rows in one step."""
    samples: Annotated[int, NOTICE] = Field(default=8, ge=1, le=2**12)
    """Completions to each row. The infer.* keys say how to sample them."""
    rewards: Annotated[str | None, NOTICE, COMMA_LIST] = None
    """Functions as FILE.py:name or module:name, reward models, or built-in rewards such as final_number."""
    weights: Annotated[Weights, NOTICE, COMMA_LIST] = None
    """One for each of those, such as 1,0.2. Default: all 1."""
    answer: Annotated[str, NOTICE] = "answer"
    """For the rewards final_number and exact_match: the column that has the right answer."""
    regex: Annotated[str | None, NOTICE] = None
    """For the reward regex: a pattern that a completion must contain."""
    kl: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """The weight of a KL term against the model as the run starts."""
    divide_by_std: Annotated[bool, NOTICE] = True
    """Divide advantages by the standard deviation of their group's rewards."""
    drop_cut_off: Annotated[bool, NOTICE] = False
    """Learn nothing from completions that reach infer.max_new_tokens, or the model's last position."""
    eval_temperature: Annotated[NonNegativeFloat | None, NOTICE] = None
    """The temperature for held-out rows. 0 evaluates greedily. Default: that of training."""
    keep_rollouts: Annotated[NonNegativeInt, FREE] = 100
    """rollouts/ keeps the completions of the last so many steps."""
    reward_seconds: Annotated[float, FREE] = Field(default=600, gt=0, le=10**6)
    """A reward function counts as hung if it takes longer for a step's completions, or an evaluation's."""
