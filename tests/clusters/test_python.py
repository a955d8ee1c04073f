"""The Python API on real clusters."""

import json
import sys

import pytest

MAP = """
import json, os, signal, sys, threading, time
from stagerun.api import Launcher, attach

def square(number, folder):
    start = time.time()
    time.sleep(1)
    if number == 2:
        raise ValueError("no twos")
    return number**2, os.environ["MY_INDEX"], os.environ.get("SLURM_ARRAY_TASK_ID"), start, time.time()

scheduler, folder, flags = json.loads(sys.argv[1])
launcher = Launcher(scheduler, {"array_variable": "MY_INDEX"}, folder=folder, **flags)
handle = launcher.map(square, [(number, folder) for number in range(4)], at_once=1)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    handle.wait()
except KeyboardInterrupt:
    results = attach(handle.id).results(return_exceptions=True)
    print(json.dumps([repr(it.__cause__) if isinstance(it, Exception) else it for it in results]))
"""


@pytest.mark.on("sbatch", "bsub", "k8s")
def test_a_function_map_is_a_native_array_that_an_interrupt_leaves_running(site, exchange):
    flags = {"cpu": 1} | site.flags()
    output = site.run(sys.executable, "-c", MAP, json.dumps([site.name, str(exchange), flags]))
    assert "The job goes on" in output
    zero, one, two, three = json.loads(output.splitlines()[-1])
    assert two == "ValueError('no twos')"
    assert [it[:2] for it in (zero, one, three)] == [[0, "0"], [1, "1"], [9, "3"]]
    assert site.name != "sbatch" or three[2] == "3"
    moments = [moment for span in sorted(it[3:] for it in (zero, one, three)) for moment in span]
    assert moments == sorted(moments)
