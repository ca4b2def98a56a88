import pytest

from harness.checkpoints import write_moe
from harness.neighbours import only_loopback


@pytest.fixture(scope="module", autouse=True)
def _no_route_out(namespaces):
    with only_loopback():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its output depends on every token's keys and values."""
    return write_moe(tmp_path_factory.mktemp("model"))
