"""The store's size limit, with the snapshots that each format's release wrote."""

import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest

from harness.servers import ROOT
from llm_recover.snapshot import limit
from llm_recover.snapshot.store import Snapshot, SnapshotStore


@pytest.fixture
def add(store):
    """Each is newer than the last."""
    store.mkdir(mode=0o700)

    def add(format_number=3):
        number = len(list(store.iterdir()))
        (manifest,) = (ROOT / f"tests/data/snapshot-format-{format_number}").rglob("manifest.json")
        path = shutil.copytree(manifest.parent, store / f"{number:016x}-00000000")
        path.chmod(0o700)
        (path / "padding").write_bytes(bytes(1_000_000))
        (path / "lock").touch()
        os.utime(path / "lock", (number, number))
        return path

    return add


def left_after(store, chosen_limit):
    limit.enforce(SnapshotStore(store, create=False), chosen_limit)
    return sorted(store.iterdir())


def test_the_least_recently_used_go_first_but_none_that_is_in_use(add, store, caplog):
    in_use, used_again, _, _, newest = (add() for _ in range(5))
    with closing(Snapshot(used_again)) as snapshot:
        snapshot.note_use()
    with closing(Snapshot(in_use)):
        assert left_after(store, 3_900_000) == [in_use, used_again, newest]
        assert left_after(store, 1) == [in_use]
    assert "over its limit" in caplog.text


def test_by_default_only_what_a_replica_took_by_itself_is_dropped(add, store, monkeypatch):
    spared = [add(1), add(2), add()]
    with closing(Snapshot(spared[-1])) as created:
        created.keep()
    automatic = add()
    assert left_after(store, None) == [*spared, automatic]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2))
    assert left_after(store, None) == spared
    assert left_after(store, 1) == []
