"""Faults to plant in a rank. As a script, it is the training worker with the faults in $FAULTS planted."""

import functools
import gc
import os
import pkgutil
import signal
import time
from functools import partial


def _hook(target, action, rank, when, after):
    owner, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args, **kwargs):
        due = rank in (None, int(os.environ["RANK"])) and when(*args)
        if due and not after:
            action()
        result = original(*args, **kwargs)
        if due and after:
            action()
        return result

    setattr(owner, name, hooked)


def _always(*_):
    return True


def _mentions(text, *args):
    return any(text in str(getattr(arg, "path", arg)) for arg in args if not isinstance(arg, dict))


def _is_step(step, _train_step, _batch, number, _lr):
    return number == step


def on_call(target, action, rank=None, mentioning=None, after=False):
    when = partial(_mentions, mentioning) if mentioning else _always
    return partial(_hook, target, action, rank, when, after)


def at_step(step, action, rank=None):
    return partial(_hook, "stagerun.train.step.TrainStep.step", action, rank, partial(_is_step, step), False)


def after_rows(count, action):
    def due(results, *_):
        return results.summary.rows >= count

    _hook("stagerun.store.results.lines.ResultsFile.add", action, 0, due, False)


def _send(number):
    os.kill(os.getpid(), number)
    time.sleep(0.05)


def send(number=signal.SIGTERM):
    return partial(_send, number)


def sleep(seconds):
    return partial(time.sleep, seconds)


def _once(path, action):
    if not os.path.exists(path):
        open(path, "w").close()
        action()


def once(path, action):
    return partial(_once, path, action)


def _hold(step, path):
    made = []
    _hook("stagerun.common.signals.StopSignals.__init__", None, None, made.append, False)

    def wait():
        while not (os.path.exists(path) or made[0].arrived.wait(0.05)):
            pass

    at_step(step, wait)()


def held_at(step, path):
    """That step waits for the file, or for a signal to stop."""
    return partial(_hold, step, path)


def signal_the_launcher():
    os.kill(os.getppid(), signal.SIGTERM)


def with_no_c_compiler():
    os.environ["CC"] = "no-such-compiler"


def through_onednn(change=setattr):
    """As on an AMD core with a large model. A rank says so at its first such matmul."""
    from stagerun.models.kernels import onednn_linear

    limits = {"_LEAST_WEIGHTS": 1, "_LEAST_MULTIPLICATIONS": 1, "_LEAST_ROWS": 7, "_BLOCK_VALUES": 1}
    for name, value in limits.items():
        change(onednn_linear, name, value)
    change(onednn_linear, "limit_kernel_cache", functools.cache(partial(print, THROUGH_ONEDNN, flush=True)))
    change(onednn_linear, "suits_machine", _always)


def in_small_pieces():
    """As with a large model: the head runs in chunks, gradients fill many buckets, and so on."""
    from stagerun.models.cut import outputs
    from stagerun.models.kernels.inference import swapped_linear
    from stagerun.parallel import gradients, host_memory, offload
    from stagerun.store.checkpoints import tensors
    from stagerun.train import optimizer

    outputs.chunk_rows = lambda *_: 16
    gradients._BUCKET_VALUES = host_memory._LEAST_PINNED_BYTES = tensors._FILE_BYTES = 2**13
    offload._LEAST_BYTES, host_memory._PAGE_BYTES, optimizer._VALUES_AT_ONCE = 256, 2**13, 2**11
    swapped_linear._LEAST_WEIGHTS = 1


THROUGH_ONEDNN = "multiplied through oneDNN"
KILL = send(signal.SIGKILL)
WRITE = "stagerun.store.checkpoints.saver.write_tensors"


if __name__ == "__main__":
    from stagerun.apps import train
    from stagerun.common.imports import without_collection
    from stagerun.common.signals import STOP_SIGNALS

    # Planting imports torch, whose threads must start with the signals blocked, as they do in `main`.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    with without_collection():
        for fault in eval(os.environ["FAULTS"]):
            fault()
    train.main()
    # Python's collections at exit would take a second.
    gc.freeze()
