"""A replica stays what it was at its start, with the scriptable engine."""

import json
import shutil
import socket

import pytest

from harness.servers import BIN, environment, run
from harness.snapshots import snapshot_variables
from llm_recover.supervisor.state.run_dir import registry

pytestmark = pytest.mark.slow


def write_model(folder, version):
    folder.mkdir(exist_ok=True)
    for name in ("template.txt", "late.json", "weights.safetensors"):
        (folder / name).write_text(version)
    return folder


def seen(replica):
    return replica.http.get("/inputs", params={"late": "late.json"}).raise_for_status().json()


def fail_over_twice(replica):
    """The second engine to take over has started since the call."""
    for _ in range(2):
        replica.wait_for("parked")
        recoveries = len(replica.status().recoveries)
        replica.kill_primary()
        replica.wait_for_recovery(recoveries + 1)
        replica.http.post("/generate")
    replica.wait_for("parked")


@pytest.fixture
def start(criu, scripted, tmp_path):
    script_dir = tmp_path / "script"
    script_dir.mkdir()
    (script_dir / "model.bin").touch()

    def start(*arguments, env=None):
        env = snapshot_variables(tmp_path / "snapshots") | (env or {})
        return scripted(arguments=arguments, env=env, script_dir=script_dir)

    return start


def snapshot_command(tmp_path, *words, **variables):
    env = environment(**snapshot_variables(tmp_path / "snapshots"), **variables)
    return run(BIN / "llm-recover", "snapshot", *words, env=env).stdout


def test_files_may_change_move_and_vanish(scripted, tmp_path):
    (current := tmp_path / "current").symlink_to(write_model(tmp_path / "v1", "old"))
    (config := tmp_path / "config.yaml").write_text("old")
    copies_before = set(registry().glob("pinned-*"))
    replica = scripted(arguments=["--model", current, f"--config={config}"])
    replica.wait_for("parked")
    assert replica.status().changed_inputs == ()

    current.unlink()
    current.symlink_to(write_model(tmp_path / "v2", "new"))
    (current / "added.jinja").touch()
    shutil.rmtree(tmp_path / "v1")
    config.unlink()
    fail_over_twice(replica)
    assert seen(replica) == {"config": "old", "template": "old", "late": "old"}
    assert replica.status().alerts == []
    assert replica.status().changed_inputs == (
        f"{config} is gone",
        f"{current}/added.jinja is new",
        f"{current}/late.json has changed",
        f"{current}/template.txt has changed",
        f"{current}/weights.safetensors has changed",
    )
    shown = run(BIN / "llm-recover", "status", "--dir", replica.run_dir).stdout
    assert f"have moved on; `llm-recover reload` would take them up:\n  {config}" in shown
    ours = {
        folder
        for folder in set(registry().glob("pinned-*")) - copies_before
        if (folder / "disk" / tmp_path.relative_to("/")).exists()
    }
    assert [folder.stat().st_mode & 0o777 for folder in ours] == [0o700, 0o700]
    assert replica.stop() == 0
    assert not any(folder.exists() for folder in ours)


def test_later_engines_need_neither_the_hub_nor_its_cache(scripted, hub, tmp_path):
    hub.push("org/model", write_model(tmp_path / "model", "old"))
    replica = scripted(arguments=["--model", "org/model"], env=hub.env)
    replica.wait_for("parked")
    hub.push("org/model", write_model(tmp_path / "model", "new"))
    shutil.rmtree(hub.env["HF_HUB_CACHE"])
    hub.requests.clear()
    fail_over_twice(replica)
    assert seen(replica) == {"template": "old", "late": "old"}
    assert hub.requests == []


def test_a_model_that_is_nowhere_is_named(scripted, hub):
    replica = scripted(arguments=["--model", "org/typo"], env=hub.env)
    assert replica.process.wait(20) == 1
    replica.wait_for_log("org/typo is not on this disk, and cannot be had from the hub")


def test_a_hub_that_never_answers_does_not_delay_a_stop(scripted, hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(20)
        env = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        replica = scripted(arguments=["--model", "org/model"], env=env)
        with silent.accept()[0]:
            processes = replica.processes()
            replica.process.terminate()
            assert replica.process.wait(20) == 0
    assert not [process for process in processes if process.is_running()]


def test_an_engine_that_loaded_something_else_never_parks(scripted):
    replica = scripted(script=["e2.other-tokenizer"])
    assert replica.wait_for("parked").id == "e3"
    replica.wait_for_log("e2 failed: it differs from the first in its tokenizer")


def test_other_weights_end_the_streams_and_the_replica(scripted, tmp_path):
    (script_dir := tmp_path / "script").mkdir()
    (script_dir / "model.bin").write_text("the checkpoint")
    script = ["e1.wait-at-2", "e2.fail-start"]
    replica = scripted("--shadows", "0", script=script, script_dir=script_dir)
    replica.wait_for("serving")
    body = {"tokens": 5, "wait_at": [2]}
    with replica.http.stream("POST", "/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        events = [next(lines), next(lines)]
        (script_dir / "model.bin").write_text("a fine-tune")
        replica.kill_primary()
        events += lines
    first, second, last = events
    assert "error" not in first
    assert "error" not in second
    assert "error" in last
    assert replica.process.wait(20) == 1
    replica.wait_for_log("the weights that this replica started with can no longer be had")


def test_a_restart_takes_a_snapshot_only_if_no_file_differs(start, tmp_path):
    model = write_model(tmp_path / "model", "old")
    with start("--model", model) as first:
        first.wait_for_snapshot()
    (model / "template.txt").write_text("old")  # the same contents, at another time
    with start("--model", model) as second:
        assert second.wait_for("serving").started_from == "snapshot"
        assert seen(second) == {"template": "old", "late": "old"}
    (model / "added.jinja").touch()
    with start("--model", model) as third:
        assert third.wait_for("serving").started_from == "cold"
        third.wait_for_log("added.jinja is new")


def test_a_restart_asks_the_hub_unless_it_is_offline(start, hub, tmp_path):
    hub.push("org/model", write_model(tmp_path / "model", "old"))
    with start("--model", "org/model", env=hub.env) as first:
        first.wait_for_snapshot()
    with start("--model", "org/model", env=hub.env) as second:
        assert second.wait_for("serving").started_from == "snapshot"
    hub.push("org/model", write_model(tmp_path / "model", "new"))
    with start("--model", "org/model", env=hub.env) as third:
        assert third.wait_for("serving").started_from == "cold"
        assert seen(third) == {"template": "new", "late": "new"}
    hub.requests.clear()
    offline = hub.env | {"HF_HUB_OFFLINE": 1}
    with start("--model", "org/model", env=offline) as fourth:
        fourth.wait_for_snapshot()
    with start("--model", "org/model", env=offline) as fifth:
        assert fifth.wait_for("serving").started_from == "snapshot"
    assert hub.requests == []


@pytest.mark.parametrize("place", ["variable", "flag"])
def test_a_replaced_secret_is_not_restored_and_prune_finds_it(start, tmp_path, place):
    def with_secret(secret, pod):
        if place == "flag":
            return start("--api-key", secret, env={"HOSTNAME": pod})
        return start(env={"DATABASE_URL": secret, "HOSTNAME": pod})

    with with_secret("old", "pod-1") as first:
        snapshot = first.wait_for_snapshot()
    with with_secret("old", "pod-2") as second:
        assert second.wait_for("serving").started_from == "snapshot"
        with with_secret("new", "pod-3") as third:
            assert third.wait_for("serving").started_from == "cold"
            third.wait_for_snapshot()
    listed = json.loads(snapshot_command(tmp_path, "list", "--json"))
    problems = {entry["name"]: entry["problem"] for entry in listed}
    assert "a later start had another value" in problems.pop(snapshot.name)
    assert list(problems.values()) == [None]
    assert snapshot_command(tmp_path, "prune") == f"{snapshot.name}: removed\n"


def test_prune_knows_a_secret_of_its_own_environment(start, tmp_path):
    with start(env={"AUTH_TOKEN": "old"}) as replica:
        snapshot = replica.wait_for_snapshot()
    assert snapshot_command(tmp_path, "prune") == ""
    assert snapshot_command(tmp_path, "prune", AUTH_TOKEN="old") == ""
    assert snapshot_command(tmp_path, "prune", AUTH_TOKEN="new") == f"{snapshot.name}: removed\n"
