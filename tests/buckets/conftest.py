import pytest
import s3

from stagerun.storage import lock


@pytest.fixture
def url():
    return s3.new_url()


@pytest.fixture
def proxy(monkeypatch):
    """Everything of stagerun's goes through it. The tests' own client does not."""
    with s3.Proxy() as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture(autouse=True)
def _no_claim_is_left():
    yield
    lock._claim = None
