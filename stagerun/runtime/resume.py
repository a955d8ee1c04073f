"""Finds where a run stands: finished, at some checkpoint, or not begun."""

import itertools
from dataclasses import dataclass

from stagerun.errors import JobError
from stagerun.key_rules import Change
from stagerun.parallel.mesh import Mesh
from stagerun.spec.job import changes, on_resume
from stagerun.store.checkpoint import Checkpoint
from stagerun.store.folder import RunFolder
from stagerun.store.record import RunRecord
from stagerun.telemetry.console import Console

_REWARD_KEYS = {"rl.rewards", "rl.weights", "rl.regex", "rl.answer"}


@dataclass
class History:
    folder: RunFolder
    record: RunRecord
    """This job's own."""
    earlier: RunRecord | None
    mesh: Mesh
    console: Console

    def finished_steps(self) -> int | None:
        """The steps of a finished run, unless this job asks for more."""
        earlier, keys = self.earlier, self.record.keys
        if not (earlier and earlier.finished_steps and self.mesh.from_leader(self.folder.model.exists)):
            return None
        # The first release kept merged/ when it extended a run without merging.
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
        # A release that lacked this key wrote its results whole, or not at all.
        return bool(
            earlier and size and (size == earlier.results_bytes or "infer.parquet" not in earlier.keys)
        )

    def announce_rows(self, done: int, total: int) -> None:
        if done and self.earlier:
            self.console.say(f"Resuming after {done:,} of {total:,} rows.")
            changed = changes(self.earlier.keys, self.record.keys)
            for change in filter(None, map(changed.get, ("model.precision", "parallel.compress"))):
                self.console.say(f"Notice: {change}.")

    def newest_whole_checkpoint(self) -> Checkpoint | None:
        mesh = self.mesh
        for checkpoint in reversed(mesh.from_leader(lambda: Checkpoint.all_in(self.folder.checkpoints))):
            damage = [found for found in mesh.gather(checkpoint.damage(mesh.rank, mesh.size)) if found]
            if not damage:
                return checkpoint
            if mesh.leads:
                names = (f"damaged-{checkpoint.path.name}" + "+" * again for again in itertools.count())
                aside = next(path for name in names if not (path := checkpoint.path.with_name(name)).exists())
                self.folder.storage.move(checkpoint.path, aside)
                self.console.say(
                    f"Warning: {checkpoint.path} is damaged: {damage[0]}. It is now {aside.name}."
                )
        if self.earlier and self.earlier.finished_steps:
            raise JobError(
                f"The run in {self.folder.path} finished, and has no whole checkpoint to carry on from. "
                f"To train its model further, give --model {self.folder.model} and another --out."
            )
        if self.earlier:
            self.console.say("There is no whole checkpoint, so the run starts from its first step.")
        return None

    def announce(self, saved_keys: dict[str, object], step: int) -> None:
        self.console.say(f"Resuming after step {step}.")
        changed = changes(saved_keys, self.record.keys)
        for key, change in changed.items():
            rule = self._rule_of(key)
            if rule == "repacks":
                self.console.say(f"Notice: {change}, so the packs will differ from an unbroken run's.")
            elif rule == "notice":
                self.console.say(f"Notice: {change}.")
        if changed.keys() & _REWARD_KEYS:
            self.record.best_from = step + 1
            if self.record.keys["train.best"]:
                self.console.say(
                    "Notice: the rewards differ, so train.best counts only the steps from here on."
                )

    def _rule_of(self, key: str) -> Change:
        """For GRPO, how replies are drawn is part of the training."""
        if key.startswith("infer.") and self.record.keys["train.task"] == "grpo":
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
