"""What a handle shows in a notebook's cell."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from stagerun.api.ticket import Ticket
from stagerun.store.attempts import read_attempts
from stagerun.store.folder import RunFolder, read_lines

_LEAST_SECONDS_BETWEEN_REDRAWS = 1.5


def html(id: str, state: str, ticket: Ticket, states: list[str], last_line: str) -> str:
    from stagerun.report import charts

    lines, losses = [f"<b>{state}</b> <code>{escape(id)}</code>"], []
    for number, (part, own) in enumerate(zip(ticket.parts, states, strict=True)):
        if not part.out or ticket.kind != "train":
            continue
        folder = RunFolder(part.out)
        metrics, attempts = list(read_lines(folder.metrics)), read_attempts(folder.attempts)
        losses.append([(line["step"], line["loss"]) for line in metrics if line.get("loss") is not None])
        step, total = metrics[-1]["step"] if metrics else 0, attempts[-1].total if attempts else 0
        text = f'<progress value="{step}" max="{total or 1}"></progress> step {step}/{total or "?"}'
        if part.point:
            keys = escape(", ".join(f"{key}={value}" for key, value in part.point.items()))
            text += f' <span style="color: {charts.colour(number)}">■</span> <code>{keys}</code> {own}'
        lines.append(text)
    if ticket.kind == "call" and ticket.is_array:
        ended = sum(own in ("SUCCEEDED", "FAILED", "CANCELLED") for own in states)
        lines.append(f'<progress value="{ended}" max="{len(states)}"></progress>')
    if last_line:
        lines.append(f"<code>{escape(last_line)}</code>")
    if any(losses):
        lines.append(f'Loss<br><img src="{charts.lines(losses)}" alt="Loss, by step">')
    return f"<div>{'<br>'.join(lines)}</div>"


@contextlib.contextmanager
def live(render: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Gives a function that redraws one output of the running cell. Outside a notebook it does nothing."""
    ipython = sys.modules.get("IPython")
    in_notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
    output: Any = None
    due = 0.0

    def redraw() -> None:
        nonlocal output, due
        if not in_notebook or (start := time.monotonic()) < due:
            return
        from IPython.display import display

        if output:
            output.update({"text/html": render()}, raw=True)
        else:
            output = display({"text/html": render()}, raw=True, display_id=True)
        # Rendering takes a core from a local job, so it gets a twentieth of the time at most.
        due = start + max(_LEAST_SECONDS_BETWEEN_REDRAWS, 20 * (time.monotonic() - start))

    yield redraw
    # A job that had ended before the wait is not shown.
    if output:
        output.update({"text/html": render()}, raw=True)
