"""The keys rl.* of train.task=grpo."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from stagerun.spec.episodes import EpisodeKeys
from stagerun.spec.key_rules import COMMA_LIST, FREE, NOTICE, REPACKS
from stagerun.spec.lists import Weights


class RlKeys(EpisodeKeys):
    prompts: Annotated[int, REPACKS] = Field(default=8, ge=1, le=2**16)
    """For train.task=grpo, and for on-policy distillation: the rows in one step."""
    samples: Annotated[int, NOTICE] = Field(default=8, ge=1, le=2**12)
    """Completions to each row. The infer.* keys say how to sample them."""
    rewards: Annotated[str | None, NOTICE, COMMA_LIST] = None
    """Functions as FILE.py:name or module:name, reward models, or built-in rewards such as final_number."""
    weights: Annotated[Weights, NOTICE, COMMA_LIST] = None
    """One for each of those, such as 1,0.2. Default: all 1."""
    answer: Annotated[str, NOTICE] = "answer"
    """For final_number, exact_match and math_verify: the column that has the right answer."""
    regex: Annotated[str | None, NOTICE] = None
    """For the reward regex: a pattern that a completion must contain."""
    kl: Annotated[NonNegativeFloat, NOTICE] = 0.0
    """The weight of a KL term against the model as the run starts."""
    divide_by_std: Annotated[bool, NOTICE] = True
    """Divide advantages by the standard deviation of their group's rewards."""
    drop_cut_off: Annotated[bool, NOTICE] = False
    """Learn nothing from completions that reach infer.max_new_tokens, or the model's last position."""
    refills: Annotated[int, NOTICE] = Field(default=0, ge=0, le=100)
    """Dynamic sampling: how many times a step may replace its groups of equal rewards by new rows."""
    updates: Annotated[int, NOTICE] = Field(default=1, ge=1, le=100)
    """Optimizer updates on each step's completions. After the first, the importance ratio is clipped."""
    clip_low: Annotated[float, NOTICE] = Field(default=0.2, gt=0, le=1)
    """The ratio is clipped at 1 less this."""
    clip_high: Annotated[PositiveFloat | None, NOTICE] = None
    """The ratio is clipped at 1 plus this. Default: rl.clip_low."""
    ratio: Annotated[Literal["token", "sequence"], NOTICE] = "token"
    """Whether each token has its own ratio, or a completion's tokens share their geometric mean (GSPO)."""
    eval_temperature: Annotated[NonNegativeFloat | None, NOTICE] = None
    """The temperature for held-out rows. 0 evaluates greedily. Default: that of training."""
    keep_rollouts: Annotated[NonNegativeInt, FREE] = 100
    """rollouts/ keeps the completions of the last so many steps."""
    reward_seconds: Annotated[float, FREE] = Field(default=600, gt=0, le=10**6)
    """A reward function counts as hung if it takes longer for a step's completions, or an evaluation's."""
