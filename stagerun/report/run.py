"""What a report shows of one run folder, which may still be growing."""

import itertools
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import as_messages, said_by
from stagerun.report.status import Status, duration
from stagerun.spec.keys.train import Goal
from stagerun.storage.places import AnyPlace
from stagerun.store.best import Best
from stagerun.store.completions import EvalCompletion, read_completions
from stagerun.store.folder import is_evaluated, read_lines
from stagerun.store.profiles import read_lanes
from stagerun.store.results.lines import Summary
from stagerun.store.rollouts import newest_rollouts

_SAMPLES, _EXTREMES, _LONGEST_CELL = 10, 3, 600
_LATEST = {
    "Loss": "loss",
    "Evaluation loss": "eval_loss",
    "Reward": "reward",
    "Held-out reward": "eval_reward",
}


class Run:
    def __init__(self, path: AnyPlace) -> None:
        self.status = Status(path)
        self.folder = folder = self.status.folder
        if not self.status.record:
            raise JobError(f"The job in {path} is still starting, so there is nothing to report.")
        self.record, self.attempts = self.status.record, self.status.attempts
        self.lanes = read_lanes(folder.profile)
        self.job = folder.config.read_text(encoding="utf-8") if folder.config.exists() else ""
        self.metrics = [line | self._rates(line) for line in read_lines(folder.metrics)]
        self.samples = [
            {name: cell(value) for name, value in line.items() if not _repeats_text(name, line)}
            for line in itertools.islice(_one_line_per_completion(read_lines(folder.results)), _SAMPLES)
        ]

    @property
    def state(self) -> str:
        """A job writes its own report while it holds the folder, so the lock would say "running"."""
        ending = self.attempts[-1].ending if self.attempts else None
        if ending == "finished" and self.record.ran_out_of_patience:
            return "finished early"
        return ending or self.status.state

    @cached_property
    def best(self) -> Best:
        """By train.best, or else by the evaluation's loss."""
        kept = Best.kept_in(self.folder, self.record)
        alike = (line for line in self.metrics if self.record.is_scored_as_now(int(line["step"])))
        return kept or Best.among(alike, Goal.of("eval_loss"))

    @cached_property
    def completions(self) -> list[tuple[EvalCompletion, list[tuple[int, EvalCompletion]]]]:
        """The first few prompts, each with its completions at the first, the best and the last evaluation."""
        steps = [int(line["step"]) for line in self.metrics if is_evaluated(line)]
        chosen = sorted({*steps[:1], *steps[-1:], *({self.best.step} & set(steps))})
        count = min(_SAMPLES, self.record.keys.get("train.eval_samples") or _SAMPLES // 2)
        found: dict[tuple[str, int, str], tuple[EvalCompletion, list[tuple[int, EvalCompletion]]]] = {}
        for step in chosen:
            for it in read_completions(self.folder, step)[:count]:
                found.setdefault((it.file, it.line, it.prompt), (it, []))[1].append((step, it))
        return list(found.values())

    @cached_property
    def rollouts(self) -> tuple[int, list[tuple[str, dict[str, Any]]]]:
        """The newest step that kept its completions, with the best and the worst of them."""
        step, lines = newest_rollouts(self.folder)
        ranked = sorted((it for it in lines if it.get("reward") is not None), key=lambda it: -it["reward"])
        if not ranked:
            return step, [("Sampled", it) for it in lines[:_EXTREMES]]
        count = min(_EXTREMES, len(ranked) // 2)
        best, worst = ranked[:count], ranked[len(ranked) - count :]
        return step, [*(("Best", it) for it in best), *(("Worst", it) for it in worst)]

    def series(self, name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in self.metrics if _is_number(line.get(name))]

    def facts(self, results: Summary | None = None) -> dict[str, str]:
        """Counting the results takes a pass over them, unless their writer gives its own count."""
        keys = self.record.keys
        mixed = "\n".join(f"{name}: {own['path']}" for name, own in (keys.get("data.mix") or {}).items())
        found = {
            "State": self.state,
            "Model": keys["model.name"] or keys["code.model"],
            "Data": keys["data.path"] or mixed or keys["code.data"],
            "Restarts": str(len(self.attempts[1:])),
        }
        if elapsed := self.status.elapsed or sum(line["seconds"] for line in self.metrics):
            found["Elapsed"] = duration(elapsed)
        if self.record.kind == "infer":
            found["Results"] = (results or Summary.of(read_lines(self.folder.results))).describe()
            return found | (self.status.summary.facts() if self.status.summary else {})
        total = f" of {self.attempts[-1].total:,}" if self.attempts else ""
        found["Steps"] = f"{self.metrics[-1]['step'] if self.metrics else 0:,}{total}"
        for title, name in _LATEST.items():
            if series := self.series(name):
                found[title] = f"{series[-1][1]:.4f}"
        if (best := self.best).step:
            found["Best step"] = f"{best.step:,}, with {best.goal.metric} {best.value:.4f}"
        if self.record.exported_step:
            found["Exported step"] = f"{self.record.exported_step:,}"
        if self.attempts and self.attempts[-1].trainable:
            found["Trainable parameters"] = f"{self.attempts[-1].trainable:,}"
        medians = (
            ("Tokens/s", "rate", "{:,.0f}"),
            ("Pack fill", "fill", "{:.1f}%"),
            ("Idle time", "idle", "{:.1f}%"),
        )
        for title, name, form in medians:
            if values := [value for _, value in self.series(f" {name}")]:
                found[f"{title}, median"] = form.format(statistics.median(values))
        return found

    def _rates(self, line: dict[str, Any]) -> dict[str, float]:
        """Their names begin with a space, which no task's metric is likely to."""
        if not line["step"]:
            return {}
        seconds = line["seconds"] - line.get("evaluation_seconds", 0)
        rates = {" rate": line["tokens"] / seconds}
        if room := next((it.room for it in reversed(self.attempts) if it.after < line["step"]), None):
            rates[" fill"] = 100 * line["tokens"] / room
        if isinstance(idle := line.get("idle_seconds"), list):
            rates[" idle"] = 100 * statistics.fmean(idle) / line.get("learning_seconds", seconds)
        return rates


def _repeats_text(name: str, result: dict[str, Any]) -> bool:
    is_plain = name == "message" and result[name] == {"role": "assistant", "content": result.get("generated")}
    return is_plain or (name == "token_ids" and "rewards" in result)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _one_line_per_completion(results: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for result in results:
        samples = result.get("samples")
        # A user's task may put anything under that name.
        if samples and isinstance(samples, list) and all(isinstance(it, dict) for it in samples):
            common = {name: value for name, value in result.items() if name != "samples"}
            yield from (common | sample for sample in samples)
        else:
            yield result


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{name}: {cell(inner)}" for name, inner in value.items())
    if isinstance(value, list) and (messages := as_messages(value)):
        return "".join(f"\n  {role}: {cell(_words(content))}" for role, content in map(said_by, messages))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    longest = _LONGEST_CELL if isinstance(value, str) else _LONGEST_CELL // 6
    return text if len(text) <= longest else f"{text[:longest]}…"


def _words(content: Any) -> Any:
    """A message's content may be a list of parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return " ".join(str(part["text"]) for part in content)
    return "" if content is None else content
