"""A job that is no language model: a small residual network learns which of three spirals a point lies on.

torchx run components.py:pipeline_train --config apps/spirals.yaml
"""

import json
import math
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from stagerun.protocols import Task

BLOCKS, WIDTH, SPIRALS = 6, 64, 3


def rows(split):
    draw = random.Random(split)
    for _ in range(2000 if split == "train" else 200):
        spiral, radius = draw.randrange(SPIRALS), draw.uniform(0.2, 2)
        angle = 2 * math.pi * spiral / SPIRALS + 3 * radius + draw.gauss(0, 0.2)
        yield {"point": [radius * math.cos(angle), radius * math.sin(angle)], "spiral": spiral}


class Stage(nn.Module):
    """Passes two tensors on: the hidden state, and the first embedding, which every block sees again."""

    def __init__(self, index, count):
        super().__init__()
        # Drawing every part and keeping our own gives the same weights however many stages there are.
        embed, head = nn.Linear(2, WIDTH), nn.Linear(WIDTH, SPIRALS)
        blocks = [
            nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.05)) for _ in range(BLOCKS)
        ]
        own = range(index * BLOCKS // count, (index + 1) * BLOCKS // count)
        self.embed = embed if index == 0 else None
        self.blocks = nn.ModuleDict({str(number): blocks[number] for number in own})
        self.head = head if index == count - 1 else None

    def forward(self, points, hidden=None, first=None):
        if self.embed:
            hidden = first = self.embed(points)
        for block in self.blocks.values():
            hidden = hidden + block(torch.cat([hidden, first], 1))
        return self.head(hidden) if self.head else (hidden, first)


class Trained(Stage):
    """For inference: the weights that training left, whatever its layout was."""

    def __init__(self, index, count, folder="runs/spirals/model"):
        super().__init__(index, count)
        saved = {name: tensor for file in Path(folder).iterdir() for name, tensor in load_file(file).items()}
        self.load_state_dict({name: saved[name] for name in self.state_dict()})


class Classify(Task):
    def __init__(self):
        self.seen = 0

    def inputs(self, batch):
        return torch.tensor([row["point"] for row in batch])

    def loss(self, outputs, batch):
        spirals = torch.tensor([row["spiral"] for row in batch], device=outputs.device)
        return F.cross_entropy(outputs, spirals, reduction="sum"), {
            "right": (outputs.argmax(1) == spirals).sum()
        }

    def results(self, outputs, batch):
        return [{"predicted": spiral} for spiral in outputs.argmax(1)]

    def after_step(self, figures):
        self.seen += figures["tokens"]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def finalize(self, out):
        (out / "summary.json").write_text(json.dumps(self.state_dict()))
