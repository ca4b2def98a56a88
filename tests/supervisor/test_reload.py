"""A running replica takes another command, or goes on with its own."""

import json
import random
import signal
import subprocess
import threading
import time

import pytest

from harness.scriptable_engine.stream import is_one_answer
from harness.servers import BIN, environment, free_port, kill_engine
from harness.snapshots import snapshot_variables
from llm_recover.gms.client import list_sets
from tests.simulated_gpu import SimulatedGpu

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "template.txt").write_text("old")
    return folder


@pytest.fixture
def start(scripted, model, tmp_path):
    (script_dir := tmp_path / "script").mkdir()
    (script_dir / "model.bin").write_text("the checkpoint")
    (script_dir / "all.holds-tokens").touch()

    def start(*options, flags=(), **kwargs):
        arguments = "--model", model, *flags
        replica = scripted(*options, arguments=arguments, script_dir=script_dir, **kwargs)
        replica.command_with = lambda *flags: (
            "--",
            *replica.engine_command,
            "--model",
            model,
            *flags,
        )
        replica.wait_for("serving")
        return replica

    return start


def stream(replica, key=None, **body):
    headers = {"Authorization": f"Bearer {key}"}
    response = replica.http.post("/v1/completions", json={"tokens": 8, **body}, headers=headers)
    lines = response.raise_for_status().text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data")]
    assert len(events) == 8, events
    assert is_one_answer(events)
    return events


def states(replica):
    return [(engine.id, engine.state) for engine in replica.status().engines]


def begin_waiting_stream(replica, background, **body):
    replica.script("e1.wait-at-4")
    answer = background(stream, replica, wait_at=[4], **body)
    replica.wait_for_count("events", 4)
    return answer


def test_streams_go_on_under_a_new_key_and_name_and_the_old_ones_are_refused(start, background):
    replica = start("--shadows", 2, flags=["--api-key", "old", "--served-model-name", "a"])
    replica.wait_for("parked", 2)
    answer = begin_waiting_stream(replica, background, key="old", model="a")
    replica.script("all.checks-key")
    result = replica.reload(*replica.command_with("--api-key", "new", "--served-model-name", "b"))
    assert result.returncode == 0, result.stderr
    assert "Reloading: e4 is starting with the new command" in result.stderr
    assert {event["model"] for event in answer.result()} == {"a"}
    recovery = replica.wait_for_recovery()
    assert (recovery.cause, recovery.path, recovery.why_none_kept) == ("planned", "shadow", None)

    replica.wait_for("parked", 2)
    assert states(replica) == [("e4", "serving"), ("e5", "parked"), ("e6", "parked")]
    for _ in range(2):
        assert stream(replica, "new", model="b")[0]["model"] == "b"
        old_key = {"Authorization": "Bearer old"}
        assert replica.http.post("/v1/completions", headers=old_key).status_code == 401
        replica.kill_primary()
    assert [record["engine"] for record in replica.failures()][:1] == ["e4"]


def test_routers_get_the_reloaded_engines_models_in_its_recovery(start, background):
    replica = start()
    replica.wait_for("parked")
    answer = begin_waiting_stream(replica, background)
    replica.script("e4.slow-promotion")
    assert replica.reload().returncode == 0
    answer.result()
    assert replica.wait_for("parked").id == "e4"
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    assert replica.http.get("/v1/models").json()["data"][0]["id"] == "scripted"
    assert replica.status().state == "recovering"
    replica.unscript("e4.slow-promotion")


def test_after_a_change_of_files_requests_finish_on_the_old_engine(start, model, background):
    replica = start()
    answer = begin_waiting_stream(replica, background, templated=True)
    (model / "template.txt").write_text("new")
    refused = replica.reload("--timeout", 0.2)
    assert refused.returncode == 1
    assert "1 request(s) were still open after 0.2 s" in refused.stderr

    reloading = background(replica.reload)
    replica.wait_until(lambda: replica.log.count("since a reload changed template.txt") == 2)
    held = background(stream, replica, templated=True)
    replica.wait_until(
        lambda: "llm_recover_requests_waiting 1" in replica.http.get("/metrics").text
    )
    replica.unscript("e1.wait-at-4")
    assert {event["template"] for event in answer.result()} == {"old"}
    assert {event["template"] for event in held.result()} == {"new"}
    assert reloading.result().returncode == 0
    assert replica.wait_for_recovery().kept_tokens
    assert replica.status().changed_inputs == ()


def test_a_variable_is_changed_and_an_unknown_change_empties_the_kv_cache(start):
    replica = start(env={"SCRIPTED_KEY": "old"}, script=["all.checks-key"])
    assert (
        replica.reload("--env", "SCRIPTED_KEY", env=environment(SCRIPTED_KEY="new")).returncode == 0
    )
    stream(replica, "new")
    assert replica.reload(*replica.command_with("--flavour", "mint")).returncode == 0
    stream(replica, "new")
    reasons = [recovery.why_none_kept for recovery in replica.status().recoveries]
    assert reasons == [None, "a reload changed --flavour"]


def test_another_checkpoint_sets_a_new_canary_and_the_old_weights_are_freed(start):
    replica = start()
    before = replica.http.post("/generate").text
    (replica.script_dir / "model.bin").write_text("a fine-tune")
    replica.script("e3.fail-promotion")
    replica.wait_for("parked")
    for status, owner in [(1, "e1"), (0, "e6")]:
        assert replica.reload().returncode == status
        replica.wait_for("parked")
        (weights,) = list_sets(replica.run_dir / "gms.sock")
        assert weights.key.fingerprint == f"load-by-{owner}"
        assert (replica.http.post("/generate").text == before) == bool(status)
    after = replica.http.post("/generate").text
    replica.kill_primary()
    assert replica.http.post("/generate").text == after
    assert replica.status().recoveries[-2].why_none_kept == "a reload changed the checkpoint"


@pytest.mark.parametrize(
    ("flags", "script", "cause"),
    [
        (["--flavour", "mint"], "e3.fail-start", "scripted: no such model"),
        ([], "e3.wrong-canary", "it failed the canary"),
        (["--api-key", "new"], "e3.fail-promotion", "MemoryError"),
    ],
)
def test_the_old_command_goes_on_if_the_new_engine_fails(start, background, flags, script, cause):
    replica = start(flags=["--api-key", "old"], script=[script])
    replica.wait_for("parked")
    answer = begin_waiting_stream(replica, background, key="old")
    replica.script("all.checks-key")
    result = replica.reload(*replica.command_with(*flags or ["--api-key", "old"]))
    assert result.returncode == 1
    assert "the old command serves on, since e3 failed" in result.stderr
    assert cause in result.stderr
    replica.unscript("e1.wait-at-4")
    answer.result()
    replica.wait_for("parked")
    stream(replica, "old")
    assert replica.status().alerts == []


def test_an_engine_that_dies_before_its_first_answer_is_taken_back(start, background):
    replica = start("--shadows", 2, script=["e4.slow-first-answer"])
    replica.wait_for("parked", 2)
    reloading = background(replica.reload, *replica.command_with("--served-model-name", "b"))
    replica.wait_for_recovery()
    assert "another reload is under way" in replica.reload().stderr
    assert "a reload is under way" in replica.hand_over().stderr
    replica.kill_primary()
    assert reloading.result().returncode == 1
    assert (replica.answering_engine(), replica.wait_for_recovery(2).path) == ("e2", "shadow")
    assert "model" not in stream(replica)[0]


def test_what_takes_a_restart_is_refused_before_anything_is_touched(start, tmp_path):
    replica = start()
    replica.wait_for("parked")
    (tmp_path / "here.txt").touch()
    for arguments, message in [
        (replica.command_with("--gpus", 2), "cannot change --gpus"),
        (replica.command_with("--port", free_port()), "changes neither that nor the TLS flags"),
        (replica.command_with("--config", "here.txt"), f"write here.txt as {tmp_path}/here.txt"),
        (("--", "sglang", "serve", "m"), "no serve command of this replica's engine"),
        (("--env", "LLM_RECOVER_SHADOWS=2"), "cannot change LLM_RECOVER_SHADOWS"),
        (("--env", "PYTHONHOME=/nowhere"), "cannot join this supervisor"),
    ]:
        result = replica.reload(*arguments, cwd=tmp_path)
        assert result.returncode == 1
        assert message in result.stderr
    assert states(replica) == [("e1", "serving"), ("e2", "parked")]


def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_is_touched(
    start, model, tmp_path
):
    gpu = SimulatedGpu(tmp_path / "gpu")
    replica = start(flags=["--gpus", 1], env=gpu.env)
    replica.wait_for("parked")
    (model / "model.safetensors").write_text(
        "a checkpoint that is several times as large as the first"
    )
    with gpu.hold(gpu.memory_bytes - gpu.used_bytes() - (8 << 20)):
        result = replica.reload()
    assert result.returncode == 1
    assert (
        f"both checkpoints do not fit: the new one takes about 16 MiB of {gpu.uuids[0]}"
        in result.stderr
    )
    assert states(replica) == [("e1", "serving"), ("e2", "parked")]


def test_an_interrupted_command_cancels_the_reload(start):
    replica = start(script=["e3.slow-start"])
    replica.wait_for("parked")
    command = [BIN / "llm-recover", "reload", "--dir", replica.run_dir]
    with subprocess.Popen(command, env=environment()) as reloading:
        replica.wait_until(lambda: ("e3", "starting") in states(replica))
        reloading.send_signal(signal.SIGINT)
    assert (replica.wait_for("parked").id, replica.answering_engine()) == ("e4", "e1")


def test_a_replica_stops_in_the_middle_of_a_reload(start, background):
    replica = start(script=["e3.slow-start"])
    replica.wait_for("parked")
    reloading = background(replica.reload)
    replica.wait_until(lambda: ("e3", "starting") in states(replica))
    assert replica.stop() == 0
    assert reloading.result().returncode == 1


def test_the_old_snapshot_is_never_restored(criu, start, tmp_path):
    store = tmp_path / "snapshots"
    replica = start(flags=["--api-key", "old"], env=snapshot_variables(store))
    old = replica.wait_for_snapshot()
    assert replica.reload(*replica.command_with("--api-key", "new")).returncode == 0
    assert not old.exists()
    assert [replica.wait_for_snapshot()] == list(store.iterdir())
    replica.script("all.checks-key")
    replica.wait_for("parked")
    replica.kill_all_engines()
    assert replica.wait_for_recovery(2).path == "snapshot"
    stream(replica, "new")


def test_kills_at_seeded_moments_leave_a_protected_replica_with_one_command(start, background):
    chance = random.Random(7)
    replica = start(flags=["--served-model-name", "name0"])
    name = "name0"
    outcomes = set()
    for number in range(1, 13):
        replica.wait_for("parked")
        primary = replica.wait_for("serving")
        answer = background(stream, replica, seconds=0.3, model=name)
        command = replica.command_with("--served-model-name", f"name{number}")
        reloading = background(replica.reload, *command)
        candidate = replica.wait_for("starting")
        time.sleep(chance.uniform(0, 1.2))
        victim = chance.choice([primary, candidate]).id
        for engine in replica.status().engines:
            if engine.id == victim and engine.pids:
                kill_engine(engine)
        assert {event["model"] for event in answer.result()} == {name}
        outcomes.add(status := reloading.result().returncode)
        name = name if status else f"name{number}"
        stream(replica, model=name)
    replica.wait_for("parked")
    assert outcomes == {0, 1}


def test_no_request_fails_or_mixes_two_commands_in_many_reloads_under_load(
    start, model, background
):
    replica = start()
    is_over = threading.Event()

    def keep_asking():
        templates = set()
        for _ in range(10_000):
            if is_over.is_set():
                break
            (template,) = {
                event["template"] for event in stream(replica, templated=True, seconds=0.01)
            }
            templates.add(template)
        return templates

    clients = [background(keep_asking) for _ in range(16)]
    try:
        for number in range(6):
            (model / "template.txt").write_text(str(number // 2))  # every other time it is the same
            assert replica.reload().returncode == 0
    finally:
        is_over.set()
    assert set.union(*(client.result() for client in clients)) >= {"old", "0", "1"}
