"""The engines' own ways of restarting sooner. They need GPUs, so this file has never run.

One that fails is reported with its cause, and the evaluation goes on.
"""

import psutil

from benchmarks.evaluation import ladder
from benchmarks.evaluation.laps import END, RESTORE, Laps
from harness.engines import NAME, VLLM, Client
from harness.servers import BIN, ROOT, Server, free_port, run
from llm_recover.servers.background import kill_all
from llm_recover.supervisor.orphans import adopt_orphans

_TIMEOUT_SECONDS = 3600


def weight_daemon(setup, count):
    if setup.kind is VLLM:
        command, ready = [BIN / "vllm", "preload", "--model"], "Weight cache daemon READY"
        attach = "--load-format", "ipc_cache"
    else:
        python = ROOT / ".venv-sglang" / "bin" / "python"
        command = [python, "-m", "sglang.srt.weight_cache.daemon", "--model-path"]
        ready, attach = (
            "weight cache daemons on node 0 are ready",
            ("--weight-cache-mode", "client"),
        )
    command += [setup.model, *setup.flags]
    env = setup.environment(PYTHONUNBUFFERED=1)
    with Server(command, setup.new_directory("daemon"), env) as daemon:
        daemon.wait_until(lambda: ready in daemon.log, _TIMEOUT_SECONDS)
        return ladder.restarts(setup, count, *attach)


def vllm_snapshot(setup, count, name):
    """It takes only a hub's model at a fixed revision, which names the downloaded directory."""

    def command(*words):
        options = {"env": setup.environment(), "timeout": _TIMEOUT_SECONDS}
        result = run(BIN / "vllm", "snapshot", *words, **options)
        assert result.returncode == 0, result.stderr

    def end_restored_engine():
        kill_all(set(psutil.Process().children(recursive=True)) - others)

    adopt_orphans()  # it detaches what it restores
    others, samples = set(psutil.Process().children(recursive=True)), []
    directory = setup.new_directory("vllm-snapshot") / "snapshot"
    model = name, "--revision", setup.model.name, "--served-model-name", NAME
    try:
        command("create", *model, *setup.flags, "--snapshot-dir", directory)
        for _ in range(count):
            laps, server, port = Laps(), Client(), free_port()
            end_restored_engine()
            laps.lap(END)
            command("restore", directory, "--host", "127.0.0.1", "--port", port)
            laps.lap(RESTORE)
            server.url = f"http://127.0.0.1:{port}"
            laps.answer(server)
            samples.append(laps.phases)
    finally:
        end_restored_engine()
    return samples


def measure(setup, count, model_name):
    """Samples by method, and the causes of failure by method."""
    attempts = {"Engine's weight daemon": lambda: weight_daemon(setup, count)}
    if setup.kind is VLLM:
        attempts["vllm snapshot"] = lambda: vllm_snapshot(setup, count, model_name)
    samples, failures = {}, {}
    for method, attempt in attempts.items():
        try:
            samples[method] = attempt()
        except (AssertionError, TimeoutError) as error:
            failures[method] = str(error)[-2000:]
    return samples, failures
