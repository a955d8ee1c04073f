"""What goes into the engine, and what comes out. It imports no torch, so tasks can use it."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagerun.data.images.image import Images
from stagerun.spec.sampling import Sampling

NO_TARGET = -1


class Request(NamedTuple):
    """A prompt to complete or, with `targets`, tokens to score."""

    prompt: list[int]
    sampling: Sampling = Sampling()
    row: int = 0
    """The random numbers depend only on this, the seed, the sample's number and the token's position."""
    first_sample: int = 0
    """The number of its first sample."""
    salt: Hashable = None
    """Requests share cached prefixes only if their salts are equal."""
    targets: np.ndarray | None = None
    """For each token of the prompt: the next token if that is to be scored, or else NO_TARGET."""
    captured: bool = False
    """Whether to capture the activations of its first sample."""
    stream: int | None = None
    """If set, the random numbers depend on this in place of `row`."""
    images: Images = ()
    pauses: bool = False
    """For one sample: it keeps its cache when it finishes, until `Engine.drop`. A request with the same id,
    whose prompt goes on from its tokens, takes that over."""


class Episode(NamedTuple):
    """What a completion of several turns has beside its tokens, which are all that follow its prompt."""

    prompt: list[int]
    images: Images
    mask: list[int]
    """1 for each token that was sampled, and 0 for the template's text between the turns."""
    messages: list[dict[str, Any]]
    """The whole chat."""
    turns: int
    tool_calls: int
    tool_errors: int
    environment: dict[str, Any] | None = None
    """Its public numbers at the end, with its reward as get_reward."""


class GenerationError(Exception):
    """Why a completion failed. The engine returns it with the completion, and other requests go on."""


class NotFiniteOutput(GenerationError):
    """The model gave a NaN or an infinity."""


class NoAllowedToken(GenerationError):
    """The grammar and the sampling rules together ruled out every token."""


class EnvironmentFailure(GenerationError):
    """The user's environment failed outside its tools, so the job must stop."""


class Completion(NamedTuple):
    tokens: list[int]
    """Those that were sampled, with any end token, or those that were scored."""
    logprobs: list[float]
    """Under the model, at a temperature of 1. Sampled tokens have them only with `Sampling.logprobs`."""
    text: str = ""
    finish: str = ""
    """Why sampling ended: eos, stop, length or context. An episode may also end by turns, or a crash."""
    entropy: float = 0.0
    """With `Sampling.entropy`: the sum over its tokens."""
    error: GenerationError | None = None
    top: Sequence[np.ndarray] = ()
    """If they were asked for: at each position, the likeliest tokens, each as its id and log-probability."""
    is_greedy: bool = True
    """For tokens that were scored: whether each was the likeliest."""
    episode: Episode | None = None


def with_distinct_samples(requests: Iterable[Request]) -> Iterator[Request]:
    """Numbers the samples of a repeated row consecutively, so that each gets its own random numbers."""
    samples = Counter[int]()
    for request in requests:
        yield request._replace(first_sample=samples[request.row])
        samples[request.row] += request.sampling.samples
