"""The process that imports the user's tools, and forks for each episode.

So every episode starts from the same state, runs beside the others, and can be killed by itself.
"""

import gc
import os
import signal
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from stagerun.common.errors import JobError
from stagerun.common.signals import STOP_SIGNALS
from stagerun.episodes.tools import UserTools
from stagerun.user_code.process import pass_over_stop_signals, serve


def _fork_episodes(connection: Connection) -> None:
    try:
        tools = UserTools(connection.recv())
    except JobError as error:
        return connection.send(error)
    except Exception as error:
        trace = "".join(traceback.format_exception(error)[-2:]).rstrip()
        return connection.send(JobError(f"Importing rl.tools or rl.environment failed:\n{trace}"))
    connection.send(None)
    # A collection in a child would copy every page that holds an object.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    while True:
        with Connection(recv_handle(connection)) as episode:
            if not os.fork():
                connection.close()
                _run_episode(episode, tools)


def _run_episode(connection: Connection, tools: UserTools) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        pass_over_stop_signals()
        os.set_inheritable(connection.fileno(), False)
        connection.send(os.getpid())
        while True:
            method, *args = connection.recv()
            try:
                connection.send(getattr(tools, method)(*args))
            except JobError as error:
                connection.send(error)
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(_fork_episodes)
