"""Runs one `torchx` command for each line of JSON, and answers with a line that holds its output.

A test may ask for a status or a log a hundred times, and a new process for each would take a second.
"""

import contextlib
import io
import json
import signal
import sys
import traceback

from torchx.cli.main import main

for line in sys.stdin:
    # A command that hangs ends this process, and so fails its test.
    signal.alarm(240)
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        try:
            main(json.loads(line))
        except Exception:
            traceback.print_exc(file=output)
    signal.alarm(0)
    print(json.dumps(output.getvalue()), flush=True)
