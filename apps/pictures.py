"""Draws pictures of coloured shapes, each with a code to learn: `python apps/pictures.py FOLDER`."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = {"R": "#d62728", "G": "#2ca02c", "B": "#1f4fd4", "Y": "#f0c814"}
CORNERS = (0, 3, 4)
QUESTION = "What is this part's code?"


def drawn(folder: Path, count: int, seed: int) -> list[dict[str, Any]]:
    """A code is the colour's first letter, and the number of corners."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, choose = [], random.Random(seed)
    for number in range(count):
        letter, corners = list(COLOURS)[number % len(COLOURS)], CORNERS[number % len(CORNERS)]
        picture = Image.new("RGB", (256, 256), (choose.randrange(225, 256),) * 3)
        circle = (choose.randrange(90, 166), choose.randrange(90, 166), choose.randrange(50, 85))
        if corners:
            turn = choose.randrange(-15, 16)
            ImageDraw.Draw(picture).regular_polygon(circle, corners, turn, fill=COLOURS[letter])
        else:
            ImageDraw.Draw(picture).circle(circle[:2], circle[2], fill=COLOURS[letter])
        picture.save(file := folder / f"{seed}-{number}.png")
        rows.append({"image": file.name, "prompt": QUESTION, "completion": f"{letter}{corners}"})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for seed, (name, count) in enumerate({"train": 60, "test": 12}.items()):
        lines = [json.dumps(row) + "\n" for row in drawn(folder, count, seed)]
        (folder / f"{name}.jsonl").write_text("".join(lines))
