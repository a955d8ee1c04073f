"""summary.json: how the completions of an inference run scored. It exists once all of them have."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pydantic import BaseModel, ValidationError

from stagerun.common.errors import require_version
from stagerun.storage.lookup import write_text
from stagerun.storage.places import Place
from stagerun.store.results.lines import Result, samples_of

VERSION = 1


class Score(BaseModel):
    reward: float | None = None
    """The mean over the rows, of each row's mean over its samples."""
    stderr: float | None = None
    """The standard error of that. The rows are its units, since a row's samples are not independent."""
    scored_rows: int = 0
    pass_at_k: dict[str, float] = {}
    """Only if every reward is 0 or 1."""

    def describe(self) -> str:
        if self.reward is None:
            return "none"
        text = f"{self.reward:.4f}" + ("" if self.stderr is None else f" ± {self.stderr:.4f}")
        return ", ".join([text, *(f"pass@{k} {it:.4f}" for k, it in self.pass_at_k.items() if k != "1")])


class RewardSummary(Score):
    version: int = VERSION
    rows: int
    functions: dict[str, Score]
    digest: str
    """Of the reward functions and their keys. A job with another scores the completions again."""

    @classmethod
    def of(cls, results: Iterable[Result], names: Sequence[str], digest: str) -> "RewardSummary":
        total, tallies, rows = Tally(), defaultdict[str, Tally](Tally), 0
        for result in results:
            samples, rows = samples_of(result), rows + 1
            total.add([it.get("reward") for it in samples])
            for name in names:
                tallies[name].add([it.get("rewards", {}).get(name) for it in samples])
        functions = {name: tallies[name].score() for name in names}
        return cls(**total.score().model_dump(), rows=rows, functions=functions, digest=digest)

    def facts(self) -> dict[str, str]:
        """By title."""
        some = f", over {self.scored_rows:,} of {self.rows:,} rows" if self.scored_rows < self.rows else ""
        own = self.functions if len(self.functions) > 1 else {}
        return {"Reward": self.describe() + some} | {
            f"Reward {name}": it.describe() for name, it in own.items()
        }


class Tally:
    def __init__(self) -> None:
        self._rows, self._mean, self._squares = 0, 0.0, 0.0
        self._passes: Counter[tuple[int, int]] | None = Counter()
        """The rows with each number of samples and of passes, until a reward is neither 0 nor 1."""

    def add(self, rewards: Sequence[float | None]) -> None:
        """Those of one row."""
        if not (given := [it for it in rewards if it is not None]):
            return
        # Welford's method.
        value, before = sum(given) / len(given), self._mean
        self._rows += 1
        self._mean += (value - before) / self._rows
        self._squares += (value - before) * (value - self._mean)
        if self._passes is not None and set(given) <= {0, 1}:
            self._passes[len(given), int(sum(given))] += 1
        else:
            self._passes = None

    def score(self) -> Score:
        if not (rows := self._rows):
            return Score()
        stderr = math.sqrt(self._squares / (rows - 1) / rows) if rows > 1 else None
        return Score(reward=self._mean, stderr=stderr, scored_rows=rows, pass_at_k=self._pass_at_k())

    def _pass_at_k(self) -> dict[str, float]:
        """The unbiased estimator: the chance that a random k of a row's samples include a pass."""
        if not (passes := self._passes):
            return {}
        most = min(samples for samples, _ in passes)
        sizes = sorted(it for it in {*(2**power for power in range(13)), 5, 10, 100, most} if it <= most)
        return {
            str(k): sum(rows * (1 - math.comb(n - c, k) / math.comb(n, k)) for (n, c), rows in passes.items())
            / self._rows
            for k in sizes
        }


def read_summary(path: Place) -> RewardSummary | None:
    """A user's own task may write a file of that name, which does not count."""
    try:
        summary = RewardSummary.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    require_version(summary.version, VERSION, path)
    return summary


def write_summary(path: Place, summary: RewardSummary) -> None:
    write_text(path, summary.model_dump_json(indent=1) + "\n")
