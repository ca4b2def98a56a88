from contextlib import ExitStack

import pytest

from harness.scripted_hosts import ScriptedHosts


@pytest.fixture
def hosts(tmp_path):
    """Makes one replica, and checks afterwards that its engines never served together."""
    made = []

    def make(count, *options, **keywords):
        made.append(stack.enter_context(ScriptedHosts(tmp_path, count, *options, **keywords)))
        return made[0]

    with ExitStack() as stack:
        yield make
    assert made[0].overlaps() == []
    for log in tmp_path.glob("*/*.log"):
        assert "the supervisor failed" not in log.read_text()
