import pytest

from harness.snapshots import snapshot_variables


@pytest.fixture
def store(tmp_path):
    return tmp_path / "snap shots"


@pytest.fixture
def script_dir(tmp_path):
    """One for all replicas, since a clone keeps the arguments that it was captured with."""
    (tmp_path / "script").mkdir()
    (tmp_path / "script" / "model.bin").write_text("the checkpoint")
    return tmp_path / "script"


@pytest.fixture
def start(criu, scripted, store, script_dir):
    def start(*options, env=None, **kwargs):
        env = snapshot_variables(store) | (env or {})
        return scripted(*options, env=env, script_dir=script_dir, **kwargs)

    return start


@pytest.fixture
def stored(start):
    """A snapshot that an earlier replica has left."""
    with start() as replica:
        return replica.wait_for_snapshot()
