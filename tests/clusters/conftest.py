import os

import pytest
import sites

NAMES = os.environ.get("CLUSTERS", "sbatch bsub local_docker k8s").split()
# Two workers, each with the clusters that it alone starts.
_WORKER = {"sbatch": "first", "local_docker": "first", "bsub": "second", "k8s": "second"}


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*names): the clusters that a test runs on. Default: all")


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        names = marker.args if marker else _WORKER
        cases = [pytest.param(name, marks=pytest.mark.xdist_group(_WORKER[name])) for name in names]
        metafunc.parametrize("site", cases, indirect=True)


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.callspec.params["site"] not in NAMES]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    running = {}

    def find(name):
        if name not in running:
            shared = tmp_path_factory.getbasetemp()
            (shared / "exchange").mkdir(exist_ok=True)
            site = sites.Site(name, shared / name, shared)
            site.start()
            running[name] = site
        return running[name]

    yield find
    for site in running.values():
        site.stop()


@pytest.fixture
def site(request, started):
    return started(request.param)


@pytest.fixture
def exchange(site, tmp_path):
    """A folder that the test and any job both see."""
    folder = site.shared / "exchange" / tmp_path.name
    folder.mkdir()
    return folder
