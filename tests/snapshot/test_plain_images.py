"""The unpacked copy, from which a running replica restores."""

import os
import shutil

import pytest

from harness.servers import environment
from harness.snapshots import flip_bit

pytestmark = pytest.mark.slow


@pytest.fixture
def replica(start):
    replica = start("--shadows", "0")
    replica.wait_for_snapshot()
    replica.wait_until(lambda: len(replica.status().engines) == 1)
    return replica


def test_a_restore_does_not_read_the_store_and_the_copy_ends_with_the_replica(replica):
    copy = replica.wait_for_unpacking()
    assert all(path.stat().st_mode & 0o077 == 0 for path in [copy, *copy.iterdir()])
    os.truncate(replica.wait_for_snapshot() / "images.data", 0)
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "snapshot"
    assert replica.stop() == 0
    assert not copy.exists()


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, lambda copy: flip_bit(copy / "pages-2.img", 0.5)]
)
def test_a_damaged_copy_is_not_used_and_is_made_again(replica, damage):
    copy = replica.wait_for_unpacking()
    damage(copy)
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "snapshot"
    replica.wait_for_log("is given up")
    replica.wait_until(lambda: replica.wait_for_unpacking() != copy and not copy.exists())


def test_with_little_memory_a_first_restore_reads_the_stream(start, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import psutil, types\n"
        "psutil.virtual_memory = lambda: types.SimpleNamespace(available=64 << 20)\n"
    )
    env = {"PYTHONPATH": f"{site}:{environment()['PYTHONPATH']}"}
    with start(env=env) as first:
        first.wait_for_snapshot()
    replica = start(env=env)
    assert replica.wait_for("serving").started_from == "snapshot"
    replica.wait_for_log("too little memory to unpack")
