"""The inference worker on one rank, which runs its requests three times more, and prints each round's time.

A size of batch is compiled when it first comes, captured the second time and tried the third. Every round has
the same batches, so the last only replays. Their tokens differ, so that they share no cached prefix.
"""

import contextlib
import json
import time

from stagerun.apps.infer import main
from stagerun.generation.engine import Engine

running, add_request, requests = Engine.running, Engine.add_request, []


def noted(engine, request_id, request):
    requests.append(request)
    add_request(engine, request_id, request)


def again(engine, turn):
    """Returns the count of generated tokens."""
    waiting, finished = list(enumerate(requests))[::-1], {}
    while len(finished) < len(requests):
        while waiting and engine.wants_requests:
            number, request = waiting.pop()
            prompt = request.prompt[turn:] + request.prompt[:turn]
            add_request(engine, (turn, number), request._replace(prompt=prompt))
        finished |= engine.step()
    return sum(len(completion.tokens) for own in finished.values() for completion in own)


@contextlib.contextmanager
def timed(engine, *arguments, **options):
    start = time.perf_counter()
    with running(engine, *arguments, **options) as size:
        yield size
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)
        for turn in (1, 2, 3):
            start = time.perf_counter()
            tokens = again(engine, turn)
            print(json.dumps({"seconds": time.perf_counter() - start, "tokens": tokens}), flush=True)


Engine.running, Engine.add_request = timed, noted
main()
