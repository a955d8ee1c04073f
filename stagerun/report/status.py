"""Where a run stands. It reads only the ends of its files, so it is quick however long the run is."""

import statistics
import time
from functools import cached_property

from stagerun.common.errors import JobError
from stagerun.spec.keys.train import Goal
from stagerun.storage.places import AnyPlace
from stagerun.store.attempts import read_attempts
from stagerun.store.best import exported_metrics
from stagerun.store.folder import RunFolder, last_lines
from stagerun.store.results.summary import read_summary

_STEPS_AVERAGED = 50
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def duration(seconds: float) -> str:
    """In its two largest units, such as 3h 5m."""
    left, parts = max(0, round(seconds)), list[str]()
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts or unit == "s":
            parts.append(f"{count}{unit}")
    return " ".join(parts[:2])


class Status:
    def __init__(self, path: AnyPlace) -> None:
        self.folder = folder = RunFolder(path)
        self.record = folder.read_record()
        self._is_held = folder.storage.is_held(folder.path)
        if not (self.record or self._is_held):
            raise JobError(
                f"{path} is no run folder, or its job has yet to start. `stagerun runs` lists them."
            )
        self.attempts = read_attempts(folder.attempts)
        self.attempt = self.attempts[-1] if self.attempts else None
        self.total = self.attempt.total if self.attempt else None
        self._steps = [line for line in last_lines(folder.metrics, _STEPS_AVERAGED) if line["step"]]
        self.loss = next((it["loss"] for it in reversed(self._steps) if it["loss"] is not None), None)
        task = self.record and self.record.task
        shows_reward = task and task.headline_metric == "reward" and self._steps
        self.reward = self._steps[-1].get("reward") if shows_reward else None
        self.summary = read_summary(folder.summary) if self.record and self.record.kind == "infer" else None
        if self.summary:
            self.reward = self.summary.reward

    @property
    def state(self) -> str:
        record, attempt = self.record, self.attempt
        # Scoring a finished run's results again may fail, or be stopped.
        has_results = (
            record and record.results_bytes and not (attempt and attempt.ending in ("failed", "stopped"))
        )
        if record and (record.finished_steps or has_results) and not self._is_held:
            return "finished early" if record.ran_out_of_patience else "finished"
        if attempt and attempt.ending and not self._is_held:
            return attempt.ending
        if self._is_held:
            return "running" if attempt and not attempt.ending else "starting"
        return "killed" if attempt else "unfinished"

    @cached_property
    def done(self) -> int:
        """Steps, or rows of inference."""
        if self._steps:
            return self._steps[-1]["step"]
        return next((line["row"] + 1 for line in last_lines(self.folder.results, 1)), 0)

    @property
    def progress(self) -> str:
        if not self.record:
            return ""
        text = f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"
        return text if self.record.kind == "train" else f"{text} rows"

    @property
    def exported(self) -> str:
        """The step that model/ holds, with the held-out metric that chose it, or else the usual one."""
        if not (self.record and (line := exported_metrics(self.folder, self.record))):
            return ""
        key = self.record.keys.get("train.best")
        names = [Goal.of(key).metric] if key else ["eval_reward", "eval_loss"]
        scores = [f"{name} {line[name]:.4f}" for name in names if line.get(name) is not None]
        return ", ".join([f"step {line['step']:,}", *scores[:1]])

    @cached_property
    def changed(self) -> float:
        return self.folder.last_change()

    @property
    def elapsed(self) -> float:
        """The seconds for which its jobs have worked, without their start-up or the waits between them."""
        spans = [(it.began.timestamp(), (it.last_seen or it.began).timestamp()) for it in self.attempts]
        if spans and self.state == "running":
            spans[-1] = spans[-1][0], time.time()
        return sum(end - start for start, end in spans)

    @property
    def seconds_left(self) -> float | None:
        attempt = self.attempt
        if not attempt or self.state.startswith("finished"):
            return None
        left = max(0, attempt.total - self.done)
        # An attempt's first step compiles and warms up.
        usual = [line for line in self._steps if line["step"] != attempt.after + 1] or self._steps
        if usual:
            return left * statistics.fmean(line["seconds"] for line in usual)
        if self.done > attempt.after and (results := self.folder.storage.log(self.folder.results).stat()):
            return left * (results.st_mtime - attempt.began.timestamp()) / (self.done - attempt.after)
        return None
