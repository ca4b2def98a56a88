from contextlib import ExitStack

import pytest

from harness.checkpoints import write_moe
from harness.neighbours import only_loopback
from tests.conftest import skip_except_in_ci


@pytest.fixture(scope="module", autouse=True)
def _no_route_out():
    with ExitStack() as stack:
        try:
            stack.enter_context(only_loopback())
        except PermissionError:
            skip_except_in_ci("a network namespace needs root")
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its output depends on every token's keys and values."""
    return write_moe(tmp_path_factory.mktemp("model"))
