"""One small job with dropout and evaluation, and its unbroken run, which interrupted runs must equal."""

import functools

import ranks
import tiny
import torch
from reference import assert_close, weights

KEYS = {
    "data__micro_tokens": 48,
    "data__buffer_rows": 5,
    "train__microbatches": 3,
    "train__epochs": 3,
    "train__lr": 1e-2,
    "train__warmup_steps": 2,
    "train__eval_every": 2,
    "checkpoint__every": 3,
}


class Job:
    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.data = tiny.save_rows(folder / "rows.jsonl", tiny.rows(28))
        self.keys = KEYS | {"data__eval_path": tiny.save_rows(folder / "held.jsonl", tiny.rows(6, 1))}

    def run(self, out, *faults, count=2, **keys):
        before = functools.partial(plant, faults)
        return ranks.train(count, self.model, self.data, out, before=before, **self.keys | keys)

    def words(self, out, **keys):
        """The same job, for a command line."""
        fixed = {
            "model__precision": "fp32",
            "device": "cpu",
            "model__name": self.model,
            "data__path": self.data,
        }
        return ranks.overrides(self.keys | fixed | {"out": out} | keys)

    @functools.cached_property
    def unbroken(self):
        self.run(self.folder / "unbroken", checkpoint__keep=99, checkpoint__background=False).succeeded()
        return self.folder / "unbroken"

    def assert_identical(self, out):
        assert figures(out) == figures(self.unbroken)
        torch.testing.assert_close(weights(out / "model"), weights(self.unbroken / "model"), rtol=0, atol=0)

    def assert_equal_to_rounding(self, out):
        torch.testing.assert_close(figures(out), figures(self.unbroken), rtol=1e-4, atol=0)
        # Adam turns rounding noise in a gradient that is truly zero, as a key bias's is, into whole steps.
        ours, theirs = (
            {name: tensor for name, tensor in weights(run / "model").items() if "c_attn.bias" not in name}
            for run in (out, self.unbroken)
        )
        assert_close(ours, theirs, tolerance=1e-3)


def plant(faults):
    for fault in faults:
        fault()


def figures(out):
    return [
        {
            k: v
            for k, v in line.items()
            if k not in ("seconds", "save_seconds", "evaluation_seconds", "peak_mb", "idle_seconds", "mfu")
        }
        for line in ranks.metrics(out)
    ]


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())
