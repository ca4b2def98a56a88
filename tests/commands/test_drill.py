"""`llm-recover drill` on the scriptable engine. Each test also checks that nothing is left."""

import signal
import sys
import tempfile
from pathlib import Path

import pytest
import trustme

from harness.scriptable_engine.command import MODULE
from harness.servers import BIN, Server, environment, is_alive, run, wait_until
from tests.simulated_gpu import SimulatedGpu
from tests.support.drills import assert_passed, drill

pytestmark = pytest.mark.slow


@pytest.fixture
def env():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield environment(TMPDIR=name)
        assert list(Path(name).glob("drill*")) == []


@pytest.fixture
def engine(tmp_path):
    """Gives a command with that script."""
    (script := tmp_path / "drilled").mkdir()

    def command(*behaviours):
        for behaviour in behaviours:
            (script / behaviour).touch()
        return [sys.executable, "-m", MODULE, "--script", script]

    yield command
    files = [Path("/dev/shm", name.read_text()) for name in script.glob("*.shm")]
    assert [file for file in files if file.exists()] == []


def test_a_pasted_command_passes_beside_its_live_replica(engine, env, scripted, gms, tmp_path):
    certificate = trustme.CA().issue_cert("llm.example").private_key_and_cert_chain_pem
    certificate.write_to_path(tmp_path / "cert.pem")
    live = scripted("--gms-socket", gms.socket, env={"TMPDIR": env["TMPDIR"]})
    live.wait_for("parked")
    wait_until(lambda: live.status().shadow_cost.host_bytes)  # it is measured in the background
    before, sets = live.status(), gms.sets()
    command = [
        *("LLM_RECOVER=1", f"LLM_RECOVER_GMS_SOCKET={gms.socket}"),
        *(BIN / "llm-recover", "serve", "--dir", live.run_dir, "--shadows", 2),
        *("--snapshot-dir", tmp_path / "snapshots", "--", *engine()),
        *(
            "--port",
            live.port,
            "--uds",
            tmp_path / "live.sock",
            "--certfile",
            tmp_path / "cert.pem",
        ),
    ]
    report = drill(command, env, kills=2)
    assert_passed(report, kills=2)
    assert (report.requests, report.near_ties, report.tolerance) == (24, 0, 0.002)
    assert report.shadow_host_bytes > 0
    assert report.shadow_device_bytes is None
    assert "Kill 2 of 2" in report.log
    assert (live.status(), gms.sets()) == (before, sets)
    assert not (tmp_path / "snapshots").exists()


def test_a_near_tie_is_no_wrong_answer(engine, env):
    report = drill(engine("e1.other-rounding", "e2.other-rounding"), env)
    assert_passed(report)
    assert report.near_ties == report.requests


def test_without_shadows_or_log_probabilities_the_summary_says_so(engine, env):
    words = "drill", "--kills=1", "--shadows", "0", "--", *engine("all.no-logprobs")
    done = run(BIN / "llm-recover", *words, env=env)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "The drill passed."), done.stderr
    rows = dict(map(str.strip, line.split(":")) for line in done.stdout.splitlines()[:-2])
    assert (rows["Recovered by"], rows["Left behind"]) == ("gms", "nothing")
    assert rows["KV tokens kept"] == "none (the cache held no complete block)"
    assert rows["Compared with stock"].startswith("the exact text")


@pytest.mark.parametrize(
    ("script", "why", "count"),
    [
        (["e2.wrong-weight"], "has the log-probability", "wrong_answers"),
        (["e1.unresumable"], "failed: the stream was cut", "failed_requests"),
        (["e2.wrong-canary"], "e2: it failed the canary", None),
        (["e2.fail-promotion"], "kill 1 was recovered by gms, and not by shadow", None),
        (["e1.leak"], "left behind: /dev/shm/", "left_behind"),
        (["stock.fail-start"], "starting the stock engine failed: the command ended with", None),
    ],
)
def test_it_fails_and_says_why(engine, env, script, why, count):
    report = drill(engine(*script), env)
    assert not report.passed
    assert why in report.problems[0]
    counts = "wrong_answers", "failed_requests", "left_behind"
    assert [name for name in counts if getattr(report, name)] == [count] * bool(count)


def test_on_a_gpu_it_measures_the_shadow_and_keeps_off_a_live_replicas(
    engine, env, scripted, tmp_path
):
    gpu = SimulatedGpu(tmp_path / "gpu")
    env, command = env | gpu.env, [*engine(), "--gpus", 1]
    live = scripted("--shadows", 0, arguments=["--gpus", 1], env=env)
    live.wait_for("serving")
    refused = run(BIN / "llm-recover", "drill", "--", *command, env=env)
    assert refused.returncode == 2
    assert f"is using {gpu.uuids[0]}" in refused.stderr
    report = drill(["env", "CUDA_VISIBLE_DEVICES=1", *command], env)
    assert_passed(report)
    assert report.shadow_device_bytes == gpu.context_bytes


def test_it_takes_snapshots_where_it_is_told_to(engine, env, criu, tmp_path):
    options = "--snapshot-dir", tmp_path / "snapshots", "--criu", criu, "--shadows", 0
    assert_passed(drill(engine("model.bin"), env, *options), path="snapshot")


@pytest.mark.parametrize(
    ("signum", "stalled"),
    [
        (signal.SIGINT, "stock"),
        (signal.SIGINT, "e2"),
        (signal.SIGTERM, "e3"),
        (signal.SIGKILL, "e2"),
    ],
)
def test_a_signal_leaves_no_process(engine, env, tmp_path, signum, stalled):
    command = [BIN / "llm-recover", "drill", "--", *engine(f"{stalled}.slow-start")]
    if signum == signal.SIGKILL:  # which leaves its directory
        env = env | {"TMPDIR": str(tmp_path)}
    with Server(command, tmp_path, env) as running:
        running.wait_until(lambda: list(command[-1].glob(f"{stalled}*.shm")), 60)
        if signum != signal.SIGKILL:
            assert "no replica" in run(BIN / "llm-recover", "status", env=env).stderr
        pids = [process.pid for process in running.processes()]
        running.process.send_signal(signum)
        assert running.process.wait(60) == (-signum if signum == signal.SIGKILL else 128 + signum)
        wait_until(lambda: not any(map(is_alive, pids)))
        assert "Traceback" not in running.log


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kills", "0", "--", "vllm", "serve"], "a whole number above 0"),
        (["--json"], "an engine command is required"),
        (["--", "sleep", "1"], "is not the serve command of a supported engine"),
        (["--", "/absent/vllm", "serve", "model"], "cannot run '/absent/vllm'"),
        (["--dir", "here", "--", "vllm", "serve"], "a --dir of its own"),
    ],
)
def test_misuse_is_named(env, words, message):
    done = run(BIN / "llm-recover", "drill", *words, env=env)
    assert done.returncode == 2, done.stderr
    assert done.stdout == "", done.stderr
    assert message in done.stderr, done.stderr
