"""The project as users get it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.engines.answers import answers, assert_answers_like
from tests.support.engines import VLLM, Protected, cpu_environment, model_path
from tests.support.servers import BIN, ROOT, run

pytestmark = pytest.mark.engine

UV = ROOT / ".tools" / "uv" / "bin" / "uv"
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def check(*command):
    result = run(*command, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def link_or_copy(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def python_for_nobody(home):
    """This interpreter, or a copy of it if it lies in root's private directories."""
    python = Path(sys.executable).resolve()
    try:
        subprocess.run([python, "-c", ""], check=True, cwd=home, **NOBODY)
    except PermissionError:
        skipped = shutil.ignore_patterns("site-packages", "test")
        shutil.copytree(sys.base_prefix, home / "python", ignore=skipped)
        return home / "python" / python.relative_to(Path(sys.base_prefix).resolve())
    return python


@pytest.fixture
def home():
    """Outside the checkout, and outside pytest's directory, which is private."""
    with tempfile.TemporaryDirectory() as name:
        if NOBODY:
            os.chown(name, NOBODY["user"], NOBODY["group"])
        yield Path(name)


def test_the_wheel_runs_the_main_job_for_a_user_who_is_not_root(home):
    check(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", home, ROOT)
    (wheel,) = home.glob("*-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("tests")]

    # An environment that already has the engine: ours, without the project.
    venv = home / "venv"
    check(UV, "venv", "--python", python_for_nobody(home), venv)
    packages = Path(sysconfig.get_path("purelib"))
    shutil.copytree(
        packages,
        venv / packages.relative_to(sys.prefix),
        ignore=shutil.ignore_patterns("*llm_recover*", "_virtualenv*"),
        copy_function=link_or_copy,
        dirs_exist_ok=True,
    )
    script = (BIN / "vllm").read_text().replace(sys.prefix, str(venv))
    (venv / "bin" / "vllm").write_text(script)
    (venv / "bin" / "vllm").chmod(0o755)
    freeze = UV, "pip", "freeze", "--python", venv
    before = set(check(*freeze).splitlines())
    check(UV, "pip", "install", "--python", venv, wheel)
    assert {line.split()[0] for line in set(check(*freeze).splitlines()) ^ before} == {
        "llm-recover"
    }

    model = shutil.copytree(model_path(), home / "model")
    env = cpu_environment(LLM_RECOVER=1, HOME=home, TMPDIR=home, LLM_RECOVER_DIR=home / "run")
    env |= {"PYTHONPATH": "", "LD_LIBRARY_PATH": str(home / "python" / "lib")}
    options = {"model": model, "env": env, "venv": venv, "cwd": home, **NOBODY}
    with Protected(VLLM, home, *VLLM.cpu_flags, **options) as replica:
        replica.wait_for("parked")
        assert all(process.uids().effective for process in replica.processes())
        before_failover = answers(replica)
        replica.kill_primary()
        assert_answers_like(replica, before_failover)
        assert replica.wait_for_recovery().path == "shadow"
    assert replica.process.returncode == 0


def test_the_demos_answer_goes_on_after_its_kill(kind, tmp_path):
    demo = [ROOT / f".venv-{kind.name}" / "bin" / "llm-recover", "demo", "--engine", kind.name]
    no_compiler = cpu_environment(
        CC="false", CXX="false", TORCHINDUCTOR_CACHE_DIR=tmp_path, **kind.forking
    )
    result = run(*demo, "--model", model_path(), env=no_compiler, timeout=900)
    assert result.returncode == 0, result.stderr
    answers = re.findall(r"^> .*\n(.*)", result.stdout, re.MULTILINE)
    before, after = re.split(r" \[kill -9[ \d]+\]", answers[1])
    assert ("Paris" in before, len(after) > len(before)) == (True, True)
    assert before + after == answers[0]
    assert "The two answers are the same." in result.stdout
