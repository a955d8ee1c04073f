"""Finds where a run stands: finished, at some checkpoint, or not begun."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from stagerun.common.errors import JobError
from stagerun.parallel.mesh import Mesh
from stagerun.spec.job import KEYS, changes, on_resume
from stagerun.spec.key_rules import Change
from stagerun.storage.digests import short_hash
from stagerun.store.best import Best
from stagerun.store.checkpoints.format import Checkpoint, State
from stagerun.store.folder import RunFolder
from stagerun.store.record import RunRecord
from stagerun.telemetry.console import Console

# Scores from before and after a change to one of these do not compare.
_SCORING_KEYS = ("rl.rewards", "rl.weights", "rl.regex", "rl.answer", "train.eval_metric_rows")
# These count only where they are set, so that the digests in earlier records stay valid.
_OPTIONAL_SCORING_KEYS = (
    "rl.eval_temperature",
    "infer.answer",
    "infer.regex",
    "rl.tools",
    "rl.environment",
    "rl.max_turns",
)
_SCORING_CODE = ("rl.tools:", "rl.environment:", "rl.rewards:", "train.eval_metric:")
_READ_OTHERWISE = "this release of stagerun gives the same data other tokens. CHANGELOG.md says why"


@dataclass
class History:
    folder: RunFolder
    record: RunRecord
    """This job's own."""
    earlier: RunRecord | None
    mesh: Mesh
    console: Console
    _damaged: list[Checkpoint] = field(default_factory=list)

    @property
    def has_other_tokens(self) -> bool:
        """From the same bytes and keys. Any other cause has been refused."""
        return "tokens" in self._unlike

    def has_other_tokens_than(self, saved: State) -> bool:
        """The record may be newer than the checkpoint."""
        if "tokens" in saved.digests and "tokens" in self.record.digests:
            return saved.digests["tokens"] != self.record.digests["tokens"]
        return self.has_other_tokens

    @property
    def precision_change(self) -> str | None:
        if not self.earlier:
            return None
        was, now = self.earlier.resolved.precision, self.record.resolved.precision
        if was and now:
            return None if was == now else f"model.precision was {was!r} and is now {now!r}"
        return changes(self.earlier.keys, self.record.keys).get("model.precision")

    def finished_steps(self) -> int | None:
        """The steps of a finished run, unless this job asks for more."""
        earlier, keys = self.earlier, self.record.keys
        if not (earlier and earlier.finished_steps and self.mesh.from_leader(self.folder.model.exists)):
            return None
        # A merged/ beside a job that did not merge is of an earlier step.
        merged = earlier.keys.get("model.lora.merge") and self.mesh.from_leader(self.folder.merged.exists)
        if keys["model.lora.merge"] and not merged:
            return None
        if earlier.ran_out_of_patience:
            enough = keys["train.patience"] and keys["train.patience"] <= earlier.keys["train.patience"]
            enough = enough and keys["train.best"] == earlier.keys["train.best"]
        elif keys["train.steps"]:
            enough = keys["train.steps"] <= earlier.finished_steps
        else:
            enough = not earlier.keys["train.steps"] and keys["train.epochs"] <= earlier.keys["train.epochs"]
        return earlier.finished_steps if enough else None

    def has_all_results(self) -> bool:
        earlier, file = self.earlier, self.folder.results
        size = self.mesh.from_leader(lambda: file.exists() and file.stat().st_size)
        return bool(earlier and size and size == earlier.results_bytes)

    def announce_rows(self, done: int, total: int) -> None:
        if not (done and self.earlier):
            return
        self.console.say(f"Resuming after {done:,} of {total:,} rows.")
        notices = [changes(self.earlier.keys, self.record.keys).get("parallel.compress"), *self._notices()]
        if self.has_other_tokens:
            notices.append(f"{_READ_OTHERWISE}. The results so far are kept")
        elif "tokens" in self.record.digests.keys() - self.earlier.digests.keys():
            notices.append(
                "an earlier release of stagerun gave the results so far, and they are kept. "
                "CHANGELOG.md says which kinds of row get other tokens from here on"
            )
        for notice in filter(None, notices):
            self.console.say(f"Notice: {notice}.")

    def newest_whole_checkpoint(self) -> Checkpoint | None:
        mesh, faults = self.mesh, list[str]()
        for checkpoint in reversed(mesh.from_leader(lambda: Checkpoint.all_in(self.folder.checkpoints))):
            damage = [found for found in mesh.gather(checkpoint.damage(mesh.rank, mesh.size)) if found]
            if not damage:
                for fault in faults:
                    self.console.say(f"Warning: {fault}.")
                return checkpoint
            self._damaged.append(checkpoint)
            faults.append(f"{checkpoint.path} is damaged: {damage[0]}")
        if self.earlier and self.earlier.finished_steps:
            raise JobError(
                f"The run in {self.folder.path} finished, and has no whole checkpoint to carry on from. "
                f"To train its model further, give --model {self.folder.model} and another --out."
            )
        if faults:
            raise JobError(
                f"The run has no whole checkpoint. {'. '.join(faults)}. Restore one from a copy, and run the "
                "same command. To start again, choose another --out."
            )
        if self.earlier:
            self.console.say("There is no checkpoint yet, so the run starts from its first step.")
        return None

    def set_damaged_aside(self) -> None:
        """Their steps will be saved again. Only the leading rank calls it."""
        for path in (it.path for it in self._damaged):
            names = (f"damaged-{path.name}" + "+" * again for again in itertools.count())
            aside = next(it for name in names if not (it := path.with_name(name)).exists())
            self.folder.storage.move(path, aside)
            self.console.say(f"{path} is now {aside.name}.")

    def announce(self, saved: State) -> None:
        self.console.say(f"Resuming after step {saved.step}.")
        changed, notices = changes(saved.keys, self.record.keys), list(self._notices())
        for key, change in changed.items():
            rule = self._rule_of(key)
            if rule == "repacks":
                notices.append(f"{change}, so the packs will differ from an unbroken run's")
            elif rule == "notice" and key != "model.precision":
                notices.append(change)
        if self.has_other_tokens_than(saved):
            notices.append(f"{_READ_OTHERWISE}. The run carries on from its weights, optimizer and row")
        elif self._has_other_answers:
            notices.append("the data's files have changed. The prompts have not, but the rewards may have")
        for notice in notices:
            self.console.say(f"Notice: {notice}.")

    def best_until(self, step: int) -> Best | None:
        """For train.best. Where scores no longer compare, it starts anew, and the former best is kept."""
        earlier, record = self.earlier, self.record
        former = earlier and self.mesh.from_leader(lambda: Best.kept_in(self.folder, earlier, step))
        scorings = [it for it in record.scorings if it[0] <= step + 1] or [(0, "")]
        if step and (cause := self._why_scores_differ()):
            record.scorings = [*scorings, (step + 1, self._scoring)]
            if record.keys["train.best"]:
                self.console.say(
                    f"Notice: {cause}, so train.best counts only the steps from here on, and any that were "
                    "scored in this way before."
                )
        else:
            record.scorings = [*scorings[:-1], (scorings[-1][0], self._scoring)]
        best = self.mesh.from_leader(lambda: Best.kept_in(self.folder, record, step))
        if former and former.step and not (best and best.step == former.step):
            record.former_bests = sorted({*record.former_bests, former.step})
            self.console.say(
                f"Step {former.step} had the best {former.goal.metric}, and stays in checkpoints/."
            )
        return best

    @property
    def _unlike(self) -> set[str]:
        return self.earlier.unlike(self.record) if self.earlier else set()

    @property
    def _has_other_answers(self) -> bool:
        """Reward functions read columns that have no tokens."""
        return "input" in self._unlike and bool(self.record.keys["rl.rewards"])

    @property
    def _changed_code(self) -> list[str]:
        before = self.earlier.resolved.code if self.earlier else {}
        return [name for name, now in self.record.resolved.code.items() if before.get(name, now) != now]

    @property
    def _scoring(self) -> str:
        record = self.record
        code = {name: it for name, it in record.resolved.code.items() if name.startswith(_SCORING_CODE)}
        keys = [record.keys[it] for it in _SCORING_KEYS]
        keys += [
            [it, record.keys[it]] for it in _OPTIONAL_SCORING_KEYS if record.keys[it] != KEYS[it].default
        ]
        return short_hash([record.digests.get("held_out"), keys, code])

    def _why_scores_differ(self) -> str | None:
        if not self.earlier:
            return None
        scoring = {*_SCORING_KEYS, *_OPTIONAL_SCORING_KEYS}
        changed = changes(self.earlier.keys, self.record.keys).keys() & scoring
        if changed - {"train.eval_metric_rows"}:
            return "the rewards differ"
        if any(name.startswith(_SCORING_CODE) for name in self._changed_code):
            return "the code that scores the replies differs"
        return "the held-out rows differ" if changed or "held_out" in self._unlike else None

    def _notices(self) -> Iterator[str]:
        """Of what has changed, and does not show in the keys."""
        if change := self.precision_change:
            yield change
        for name in self._changed_code:
            key, _, function = name.partition(":")
            yield f"the file of {function}, in {key}, has changed since the run last started"
        if self.earlier and not any(
            key.startswith("infer.") for key in changes(self.earlier.keys, self.record.keys)
        ):
            for change in self.earlier.resolved.sampling_changes(self.record.resolved):
                yield f"in sampling, {change}"

    def _rule_of(self, key: str) -> Change:
        """For a task that trains on its own completions, the sampling keys are part of the training."""
        if key.startswith("infer.") and (task := self.record.task) and task.on_policy:
            return "notice" if on_resume(key, "infer") == "fixed" else "free"
        return on_resume(key, self.record.kind)

    def announce_ignored(self) -> None:
        assert self.earlier
        changed = changes(self.earlier.keys, self.record.keys)
        for key in changed:
            if key == "model.export_dtype" or self._rule_of(key) in ("notice", "repacks"):
                advice = (
                    "use `stagerun export --dtype`" if key == "model.export_dtype" else "choose another --out"
                )
                self.console.say(f"Warning: {changed[key]}, which changes nothing here. For that, {advice}.")
        unkeyed = [f"the code of {name.partition(':')[0]} has changed" for name in self._changed_code]
        for change in [*unkeyed, *[_READ_OTHERWISE] * self.has_other_tokens]:
            self.console.say(
                f"Warning: {change}. The stored run stays as it is. For a new one, choose another --out."
            )
