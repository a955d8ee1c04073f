"""The process that runs the reward functions.

There they have a main thread, which libraries that set alarms need, and one that hangs or crashes takes
no rank with it.
"""

import asyncio
import faulthandler
import os
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from stagerun.common.errors import JobError
from stagerun.rewards.functions import Function, open_function
from stagerun.rewards.protocol import Answer, Failure, Scores, as_json
from stagerun.runtime.metric_names import LARGEST_VALUE, is_number
from stagerun.user_code.process import serve


def _scored(
    function: Function, answers: list[Answer], state: dict[str, Any], largest: float, is_metric: bool
) -> Scores | Failure:
    scores = Scores()
    try:
        result = function(answers, state, scores)
    except JobError as error:
        return Failure(f"failed: {error}")
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = [
            frame for frame in trace.stack if not frame.filename.startswith(os.path.dirname(__file__))
        ]
        return Failure(f"failed:\n{''.join(trace.format()).rstrip()}")
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        return Failure(f"gave {result!r:.100}. It must give a list, with a number or None for each reply.")
    if len(values) != len(answers):
        return Failure(f"gave {len(values):,} rewards for {len(answers):,} replies.")
    for index, value in enumerate(values):
        parts = dict(value) if isinstance(value, Mapping) else {"reward": value}
        if "score" in parts and "reward" not in parts and not is_metric:
            parts["reward"] = parts.pop("score")
        # verl's functions give the answer that they have found too.
        for name in [
            name for name, it in parts.items() if isinstance(it, str | list | dict) and name != "reward"
        ]:
            scores.extras.setdefault(str(name), [None] * len(answers))[index] = as_json(parts.pop(name))
        if not all(it is None or is_number(it, largest) for it in parts.values()):
            rule = f"A reward must be None, a finite number within ±{largest:g}, or a dict of those."
            return Failure(f"gave {value!r:.100}. {rule}", index)
        if "reward" not in parts and not is_metric:
            return Failure(f"gave {value!r:.100}. A dict needs the entry 'reward' or 'score'.", index)
        numbers = {str(name): it if it is None else float(it) for name, it in parts.items()}
        scores.values.append(None if is_metric and isinstance(value, Mapping) else numbers.pop("reward"))
        for name, number in numbers.items():
            scores.parts.setdefault(name, [None] * len(answers))[index] = number
    for name, extra in scores.extras.items():
        if len(extra) != len(answers):
            return Failure(f"gave log_extra {len(extra):,} values of {name!r} for {len(answers):,} replies.")
    return scores


def _serve(connection: Connection, loop: asyncio.Runner) -> None:
    job, spec, columns = connection.recv()
    try:
        names, functions = zip(
            *(open_function(it, spec, job, columns, loop) for it in spec.paths), strict=True
        )
    except JobError as error:
        return connection.send(error)
    except Exception as error:
        trace = "".join(traceback.format_exception(error)[-2:]).rstrip()
        return connection.send(JobError(f"{spec.key}: importing a function failed:\n{trace}"))
    connection.send(list(names))
    while True:
        index, answers, state = connection.recv()
        faulthandler.dump_traceback_later(spec.seconds, file=2)
        largest = (spec.largest or LARGEST_VALUE) / max(1, abs(spec.weights[index]))
        outcome = _scored(functions[index], answers, state, largest, spec.is_metric)
        faulthandler.cancel_dump_traceback_later()
        connection.send(outcome)


if __name__ == "__main__":
    with asyncio.Runner() as runner:
        serve(lambda connection: _serve(connection, runner))
