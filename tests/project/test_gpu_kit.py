"""The kit for GPU machines, on the simulated GPU."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpu_kit.programs.late_writes import WRITE_CLOCK
from harness.servers import ROOT, environment, is_alive, run, wait_until
from tests.simulated_gpu import H100, SimulatedGpu

pytestmark = pytest.mark.slow

UV = ROOT / ".tools" / "uv" / "bin" / "uv"
ONLY_LOOPBACK = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
PTXAS = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """Built in one place and used in another, as on another machine."""
    directory = tmp_path_factory.mktemp("kit")
    built = run(ROOT / "tools" / "build-gpu-kit", directory / "built")
    assert built.returncode == 0, built.stderr
    return (directory / "built").rename(directory / "the kit")


def run_kit(python, kit, gpu, directory, *arguments, via=()):
    """With no program on PATH, and no variable but the simulated GPU's. Returns the report."""
    report = directory / "results" / "report.json"
    # The kernels of the simulated GPU come from the kit's own copy of the tests.
    paths = f"{kit / 'suite'}:{kit / 'suite' / 'tests' / 'support'}"
    variables = {**gpu.env, "PYTHONPATH": paths, "PATH": directory, "OMP_NUM_THREADS": 1}
    bare = shutil.which("env"), "-i", *(f"{name}={value}" for name, value in variables.items())
    command = *via, *bare, python, kit, "--output", report, *arguments
    done = run(*command, cwd=directory, timeout=3000)
    assert report.exists(), done.stderr
    contents = json.loads(report.read_text())
    assert done.returncode == (0 if contents["passed"] else 1), done.stdout + done.stderr
    return contents


def statuses(report):
    return {title: check["status"] for title, check in report["checks"].items()}


def test_it_is_small_and_holds_nothing_that_comes_with_torch(kit):
    files = [path for path in kit.rglob("*") if not path.is_dir()]
    assert sum(path.stat().st_size for path in files) < 55e6
    assert not [path for path in files if path.is_symlink() or bytes(ROOT) in path.read_bytes()]
    with zipfile.ZipFile(kit / "libraries.zip") as archive:
        packages = {name.partition("/")[0] for name in archive.namelist()}
    assert {"aiohttp", "pynvml.py", "pytest", "uvicorn"} <= packages
    assert not packages & {"cuda", "numpy", "nvidia", "torch", "transformers", "triton"}


def test_it_is_not_built_over_other_files(tmp_path):
    (tmp_path / "notes").write_text("kept")
    refused = run(ROOT / "tools" / "build-gpu-kit", tmp_path)
    assert "holds something other than a kit" in refused.stderr
    assert (refused.returncode, (tmp_path / "notes").read_text()) == (1, "kept")


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--only", "drill,dril", "there is no check 'dril'"),
        ("--sizes", "1GiB,16", "'16' is not a size"),
        ("--output", "/dev/null/report.json", "cannot write /dev/null/report.json"),
    ],
)
def test_a_wrong_flag_is_named_before_anything_runs(kit, tmp_path, flag, value, message):
    refused = run(sys.executable, kit, flag, value, cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert message in refused.stderr


def test_a_size_is_measured_or_said_not_to_fit(kit, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100)
    gpu.set_reclaim_delay(0.5)
    flags = "--only", "reclaim", "--sizes", "60GiB,100GiB", "--patience", 10
    report = run_kit(sys.executable, kit, gpu, tmp_path, *flags)
    assert report["passed"], report
    times = report["seconds"]["reclaim"]
    assert times["60GiB"] >= 0.5  # so it did wait for the dead process's memory
    assert times["100GiB"] == "does not fit"
    assert "it needs 103.00 GiB" in report["checks"]["reclaim 100GiB"]["reason"]


def test_a_write_that_lands_after_the_fence_is_found(tmp_path):
    """The fence passes at once, and the kill comes late: so would kernels that outlast it."""
    code = f"""
import sys, threading
sys.path[:0] = [{str(ROOT / "tools")!r}]
from gpu_kit.programs import late_writes

async def passes(_):
    return True

def kill_later(victim, kill=late_writes.Victim.kill):
    threading.Timer(2, kill, [victim]).start()
    return late_writes.time.perf_counter()

late_writes.Fence.wait, late_writes.Victim.kill = passes, kill_later
print(late_writes.measure("queued")["wrote_after_fence"])
"""
    done = run(sys.executable, "-c", code, env=environment(**SimulatedGpu(tmp_path).env))
    assert done.stdout == "True\n", done.stderr


def test_a_check_that_hangs_is_ended_with_all_that_it_started(tmp_path):
    """In a process of its own, since the runner ends all of its descendants."""
    daemon = f"setsid sh -c 'echo $$ >{tmp_path}/pid; exec sleep 300' &"
    hang = f"({daemon}); until [ -s {tmp_path}/pid ]; do :; done; echo stuck; exec sleep 300"
    code = f"""
import sys
sys.path[:0] = [{str(ROOT / "tools")!r}]
from gpu_kit.checks import KitCheck
from gpu_kit.running import run_check
for script, deadline in [({hang!r}, 2), ("echo no result", 60), ("echo '{{}}'", 60)]:
    outcome = run_check(KitCheck("check", ["sh", "-c", script], deadline), deadline)
    print(outcome.status, repr(outcome.output))
"""
    outcomes = run(sys.executable, "-c", code).stdout.splitlines()
    assert outcomes == [r"timed out 'stuck\n'", r"failed 'no result\n'", "passed None"]
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_run_that_is_stopped_leaves_its_report_and_nothing_else(kit, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu")
    gpu.hang("cuInit", times=100)
    (scratch := tmp_path / "tmp").mkdir()
    env = {**os.environ, **gpu.env, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, kit], cwd=tmp_path, env=env) as started:
        wait_until(lambda: list(scratch.glob("kit*/stdout")), timeout=120)
        started.terminate()
    report = json.loads((tmp_path / "gpu-kit-report.json").read_text())
    assert (report["passed"], set(statuses(report).values())) == (False, {"not run"})
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_long_kernel_assembles(tmp_path, architecture):
    """The simulated GPU cannot run it."""
    (source := tmp_path / "kernel.ptx").write_bytes(WRITE_CLOCK)
    done = run(PTXAS, f"--gpu-name={architecture}", source, "-o", tmp_path / "kernel.cubin")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def bare_python(tmp_path):
    """Python 3.12 with torch 2.11, transformers 5 and what those two need."""
    env = {**os.environ, "PYENV_VERSION": "3.12"}
    create = UV, "venv", "--no-project", "--python", "3.12", tmp_path / "venv"
    install = UV, "pip", "install", "--python", tmp_path / "venv"
    for command in create, (*install, "torch==2.11.0", "transformers==5.17.0"):
        done = run(*command, env=env, cwd=tmp_path, timeout=1500)
        assert done.returncode == 0, done.stderr
    yield tmp_path / "venv" / "bin" / "python"
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.long
@pytest.mark.timeout(4800)
def test_every_check_runs_on_a_bare_machine_without_a_network(kit, bare_python, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu", card=H100, devices=1, computes=True)
    flags = "--model", "seeded:4MiB", "--sizes", "64MiB", "--patience", 6
    report = run_kit(bare_python, kit, gpu, tmp_path, *flags, via=ONLY_LOOPBACK)
    others = {title: c for title, c in report["checks"].items() if c["status"] != "passed"}
    # The simulated GPU loads and launches PTX, but does not execute it.
    assert list(others) == ["late-writes running"], json.dumps(others, indent=1)
    assert others["late-writes running"]["reason"] == "the kernels wrote nothing before the kill"

    packages = report["hardware"]["packages"]
    assert packages["torch"] == "2.11.0, from the machine"
    assert packages["pytest"].endswith("from the kit")
    assert report["checks"]["drill"]["result"]["resumed_streams"] > 0
    assert set(report["checks"]["suite"]["result"]["counts"]) == {"passed"}
    for measurement in ("attach", "promote", "reclaim"):
        assert report["seconds"][measurement]["64MiB"] > 0
    assert report["checks"]["promote 64MiB"]["result"]["kept_tokens"] > 400
    assert report["checks"]["late-writes queued"]["result"]["fence_had_evidence"]
    wait_until(lambda: gpu.used_bytes() == 0)
