"""LoRA adapters across failovers, with the scriptable engine."""

import pytest


@pytest.fixture
def write(tmp_path):
    def adapter(name, text):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_model").write_text(text)
        return str(tmp_path / name)

    return adapter


def adapters(replica, **change):
    return replica.http.get("/adapters", params=change).raise_for_status().json()


def test_every_change_is_there_after_a_kill_right_behind_it(scripted, write):
    replica = scripted()
    replica.wait_for("parked")
    for name in ("kept", "replaced", "unloaded"):
        adapters(replica, name=name, path=write(name, "old"))
    adapters(replica, name="unloaded")
    adapters(replica, name="replaced", path=write("other", "new"))
    replica.kill_primary()
    assert adapters(replica) == {"kept": "old", "replaced": "new"}
    replica.kill_all_engines()
    assert adapters(replica) == {"kept": "old", "replaced": "new"}
    assert (len(replica.status().recoveries), replica.status().alerts) == (2, [])


def test_an_adapter_whose_files_changed_is_absent_and_named(scripted, write):
    replica = scripted("--shadows", "0")
    replica.wait_for("serving")
    for name in ("kept", "changed"):
        adapters(replica, name=name, path=write(name, "old"))
    write("changed", "other weights")
    replica.kill_primary()
    assert adapters(replica) == {"kept": "old"}
    assert "'changed': 'the files in" in replica.wait_for_alert()
