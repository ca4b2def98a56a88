"""LoRA adapters across failovers, with the scriptable engine."""

import shutil

import pytest

from tests.support.live_files import contents_in

pytestmark = pytest.mark.slow


@pytest.fixture
def write(tmp_path):
    def adapter(name, text):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_config.json").write_text("{}")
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


def test_an_adapter_stays_as_it_was_loaded(scripted, write, hub, tmp_path):
    replica = scripted("--shadows", "0", env=hub.env)
    replica.wait_for("serving")
    for name in ("changed", "removed"):
        adapters(replica, name=name, path=write(name, "old"))
    write("pushed", "old")
    hub.push("org/adapter", tmp_path / "pushed")
    adapters(replica, name="pushed", path="org/adapter")
    write("changed", "new")
    shutil.rmtree(tmp_path / "removed")
    hub.push("org/adapter", tmp_path / "changed")
    replica.kill_primary()
    assert adapters(replica) == {"changed": "old", "removed": "old", "pushed": "old"}
    adapters(replica, name="pushed", path="org/adapter")
    replica.kill_primary()
    assert adapters(replica)["pushed"] == "new"
    assert replica.status().alerts == []


def test_a_copy_lasts_as_long_as_its_adapter_and_the_requests_that_began_with_it(
    scripted, write, background
):
    replica = scripted("--shadows", "0")
    replica.wait_for("serving")

    def copies():
        return sorted(text.decode() for _, text in contents_in(replica.run_dir, "adapter_model"))

    adapters(replica, name="a", path=write("a", "first"))
    adapters(replica, name="b", path=write("b", "unloaded"))
    adapters(replica, name="b")
    replica.script("e1.slow-answer")
    request = background(replica.answering_engine)
    replica.wait_for_count("started", 4)
    adapters(replica, name="a", path=write("a", "second"))
    replica.wait_until(lambda: copies() == ["first", "second"])
    replica.unscript("e1.slow-answer")
    assert request.result() == "e1"
    replica.wait_until(lambda: copies() == ["second"])
    assert replica.stop() == 0
    assert copies() == []


def test_no_handover_drops_an_adapter_that_could_not_be_pinned(scripted, write, tmp_path):
    replica = scripted()
    replica.wait_for("parked")
    path = write("odd", "old")
    (tmp_path / "odd" / "adapter_config.json").unlink()
    adapters(replica, name="odd", path=path)
    assert "could not load the LoRA adapter 'odd'" in replica.wait_for_alert()
    refused = replica.hand_over()
    assert refused.returncode == 1
    assert "would lack the LoRA adapter 'odd'" in refused.stderr
    assert adapters(replica) == {"odd": "old"}
