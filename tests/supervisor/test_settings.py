"""What clients have set through routes, across failovers, with the scriptable engine."""

import pytest

from harness.snapshots import snapshot_variables

pytestmark = pytest.mark.slow


def settings(replica, **change):
    return replica.http.get("/set", params=change).raise_for_status().json()


def test_every_change_is_there_after_a_kill_right_behind_it(scripted):
    replica = scripted()
    replica.wait_for("parked")
    for name in ("kept", "replaced", "withdrawn"):
        settings(replica, name=name, value="old")
    replica.wait_until(lambda: replica.log.count("[e2] replayed while parked") == 3)
    settings(replica, name="late", value="old", kind="late")
    settings(replica, name="withdrawn")
    expected = settings(replica, name="replaced", value="new")
    assert expected == {"kept": "old", "late": "old", "replaced": "new"}
    replica.kill_primary()
    assert settings(replica) == expected
    replica.wait_until(lambda: "[e2] replayed while promoted" in replica.log)
    replica.kill_all_engines()
    assert settings(replica) == expected
    assert replica.status().alerts == []


def test_an_engine_that_refuses_a_setting_never_serves(scripted):
    replica = scripted(script=["e2.refuse-settings"])
    replica.wait_for("parked")
    settings(replica, name="paused", value="yes", kind="late")
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "gms"
    assert settings(replica) == {"paused": "yes"}
    replica.wait_for_log("e2 failed: it did not accept the late setting")


@pytest.mark.parametrize("kind", ["optional", "unrepeatable"])
def test_a_handover_waits_until_nothing_would_be_lost(scripted, kind):
    replica = scripted(script=["e2.refuse-settings"])
    replica.wait_for("parked")
    settings(replica, name="session", value="history", kind=kind)
    refused = replica.hand_over()
    assert refused.returncode == 1
    assert f"the next engine would lack the {kind} setting" in refused.stderr
    assert settings(replica) == {"session": "history"}
    replica.unscript("e2.refuse-settings")
    settings(replica, name="session")
    assert replica.hand_over().returncode == 0
    assert replica.status().alerts == []


def test_a_snapshot_holds_no_setting(criu, scripted, tmp_path):
    script_dir = tmp_path / "script"
    script_dir.mkdir()
    (script_dir / "model.bin").touch()
    options = {"env": snapshot_variables(tmp_path / "snapshots"), "script_dir": script_dir}
    with scripted(script=["e2.slow-start"], **options) as first:
        first.wait_for("serving")
        settings(first, name="logging", value="off")
        first.unscript("e2.slow-start")
        first.wait_for_snapshot()
        first.kill_primary()
        assert settings(first) == {"logging": "off"}
    second = scripted(**options)
    assert second.wait_for("serving").started_from == "snapshot"
    assert settings(second) == {}
