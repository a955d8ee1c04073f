"""The summary of benchmarks/gpu/check.py, which may be all that comes back from a GPU machine."""

import io
import os

import pytest
import shell

CASES = """
import os, signal, time, pytest

def test_right(): pass
def test_absent(): pytest.skip()
@pytest.mark.parametrize("name", ["a", "b c"])
def test_wrong(name): raise RuntimeError("CUDA error: an illegal memory access")
def test_last():
    while not os.path.exists(os.environ["SEEN"]): time.sleep(0.01)
    os.kill(os.getppid(), signal.SIGKILL)
def test_never(): pass
"""


@pytest.mark.slow
def test_it_names_what_failed_and_what_did_not_finish(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := shell.ROOT / "benchmarks/gpu")
    import check

    class Watched(io.StringIO):
        def write(self, text):
            if "test_wrong[b c]" in text:
                (tmp_path / "seen").touch()

    (tmp_path / "test_cases.py").write_text(CASES)
    variables = {
        "PYTHONPATH": str(folder),
        "SEEN": str(tmp_path / "seen"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    report = check.Report(Watched(), {"PATH": os.environ["PATH"]} | variables)
    report.run("Tests", ["-m", "pytest", tmp_path, "-n1", *check.PLUGINS], 60, check.summary_of_tests)
    assert report.failures == ["Tests"]
    assert report.summary[1:] == [
        "2 failed, 2 not finished, 1 passed, 1 skipped",
        "failed: test_wrong[a], test_wrong[b c]\n    RuntimeError: CUDA error: an illegal memory access",
        "not finished: test_last, test_never",
        "skipped: test_absent",
    ]
