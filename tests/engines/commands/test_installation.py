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

from harness.engines import ENGINES, cpu_environment, model_path
from harness.servers import ROOT, run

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


def environment_with_engine(kind, release, home):
    """Ours, without the project."""
    ours, venv = ROOT / f".venv-{release}", home / "venv"
    check(UV, "venv", "--python", python_for_nobody(home), venv)
    packages = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    shutil.copytree(
        ours / packages,
        venv / packages,
        ignore=shutil.ignore_patterns("*llm_recover*", "_virtualenv*"),
        copy_function=link_or_copy,
        dirs_exist_ok=True,
    )
    _, _, script = (ours / "bin" / kind.name).read_text().partition("\nimport sys\n")
    (venv / "bin" / kind.name).write_text(f"#!{venv}/bin/python\nimport sys\n{script}")
    (venv / "bin" / kind.name).chmod(0o755)
    return venv


def build_wheel(home):
    check(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", home, ROOT)
    (wheel,) = home.glob("*-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("tests")]
    return wheel.as_uri()


def requirement(origin, home):
    if origin == "clone":  # as the README has it
        return ROOT
    url = build_wheel(home) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    return f"llm-recover[cuda] @ {url}"


@pytest.mark.parametrize(
    ("release", "origin"),
    [
        ("vllm-previous", "wheel"),
        pytest.param("vllm", "clone", marks=pytest.mark.long),
        pytest.param("sglang", "git", marks=pytest.mark.long),
    ],
)
def test_it_installs_beside_an_engine_and_runs_the_demo_without_root(release, origin, home):
    engine = release.removesuffix("-previous")
    venv = environment_with_engine(ENGINES[engine], release, home)
    freeze = UV, "pip", "freeze", "--python", venv
    before = set(check(*freeze).splitlines())
    check(UV, "pip", "install", "--python", venv, requirement(origin, home))
    changed = set(check(*freeze).splitlines()) ^ before
    assert {line.split()[0] for line in changed} == {"llm-recover"}

    model = shutil.copytree(model_path(), home / "model")
    env = cpu_environment(HOME=home, TMPDIR=home, CC="false", CXX="false")  # it needs no compiler
    env |= {"PYTHONPATH": "", "LD_LIBRARY_PATH": str(home / "python" / "lib")}
    command, options = venv / "bin" / "llm-recover", {"env": env, "cwd": home, **NOBODY}
    doctor = run(command, "doctor", **options)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "snapshots need root" in doctor.stdout
    demo = run(command, "demo", "--engine", engine, "--model", model, timeout=800, **options)
    assert demo.returncode == 0, demo.stderr
    answers = re.findall(r"^> .*\n(.*)", demo.stdout, re.MULTILINE)
    before, after = re.split(r" \[kill -9[ \d]+\]", answers[1])
    assert "Paris" in before
    assert len(after) > len(before)
    assert before + after == answers[0]
    assert "The two answers are the same." in demo.stdout
    prompt = int(re.search(r"Prefilling its (\d+) tokens", demo.stdout)[1])
    kept = int(re.search(r"(\d+) tokens of the KV cache were kept", demo.stdout)[1])
    assert kept > prompt > 700
