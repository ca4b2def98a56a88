"""Other software is installed under a running replica, or recovery is switched off."""

import os
import shutil
import sys
import tarfile
from importlib import metadata

import psutil
import pytest

from harness.servers import BIN, ROOT, Replica, environment, free_port, run
from llm_recover.contract.control import VERSION
from tests.support.metrics import scrape

pytestmark = pytest.mark.slow

OURS = metadata.version("llm-recover")
FIRST_RELEASE = "d418062"


def install_engine(site, version):
    for old in site.glob("an_engine-*"):
        shutil.rmtree(old)
    (folder := site / f"an_engine-{version}.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: an-engine\nVersion: {version}\n"
    )


@pytest.fixture
def site(tmp_path):
    """It stands before the checkout on the path, with a copy of the package."""
    install_engine(tmp_path / "site", "1.0")
    shutil.copytree(ROOT / "common" / "llm_recover", tmp_path / "site" / "llm_recover")
    return tmp_path / "site"


@pytest.fixture
def replica(scripted, site):
    path = f"{site}:{environment()['PYTHONPATH']}"
    replica = scripted(env={"PYTHONPATH": path, "SCRIPTED_PACKAGE": "an-engine"})
    replica.wait_for("parked")
    replica.wait_until(lambda: replica.status().versions.engine)
    return replica


def test_a_new_engine_is_noticed_at_once_and_a_reload_takes_it_up(replica, site):
    assert scrape(replica)["llm_recover_build_info", "an-engine 1.0", OURS] == 1
    install_engine(site, "2.0")
    replica.wait_until(lambda: "by an-engine 2.0" in str(replica.status().alerts))
    shown = run(BIN / "llm-recover", "status", "--dir", replica.run_dir).stdout
    assert (
        f"llm-recover {OURS}, an-engine 1.0 (installed by now: llm-recover {OURS}, an-engine 2.0)"
        in shown
    )
    assert replica.reload().returncode == 0
    replica.wait_until(lambda: replica.status().versions.engine == "an-engine 2.0")
    assert replica.status().alerts == []


def test_a_release_of_ours_with_another_protocol_is_named_at_once(replica, site):
    control = site / "llm_recover" / "contract" / "control.py"
    original = control.read_text()
    control.write_text(original.replace(f"\nVERSION = {VERSION}", f"\nVERSION = 10{VERSION}"))
    assert "restart the replica" in replica.wait_for_alert()
    newer = environment() | {"PYTHONPATH": str(site)}
    assert run(BIN / "llm-recover", "failover", "--dir", replica.run_dir, env=newer).returncode == 0
    replica.wait_for_log("it has a release of llm-recover that cannot work with this one")

    control.write_text(f"{original}\n# A release with the same protocol.\n")
    replica.wait_for("parked")
    replica.wait_until(lambda: not replica.status().alerts)


@pytest.mark.long  # it needs the repository's history
def test_this_command_line_operates_a_replica_of_the_first_release(tmp_path):
    archive = run("git", "-C", ROOT, "archive", "-o", tmp_path / "old.tar", FIRST_RELEASE)
    assert archive.returncode == 0, archive.stderr
    with tarfile.open(tmp_path / "old.tar") as old:
        old.extractall(tmp_path / "old", filter="data")
    path = ":".join(
        str(tmp_path / "old" / folder) for folder in ("", "common", "plugins", "tests/support")
    )
    port = free_port()
    engine = ["-m", "tests.support.scriptable_engine", "--port", port, "--script", tmp_path]
    command = [BIN / "llm-recover", "serve", "--", sys.executable, *engine]
    with Replica(command, tmp_path, environment(PYTHONPATH=path), port, cwd=tmp_path) as replica:
        replica.wait_for("parked")
        assert "is serving" in run(BIN / "llm-recover", "status", "--dir", replica.run_dir).stdout
        assert replica.hand_over().returncode == 0
        assert "an earlier llm-recover, which has no `reload`" in replica.reload().stderr


def test_the_version_is_printed():
    assert run(BIN / "llm-recover", "--version").stdout == f"llm-recover {OURS}\n"


def test_switched_off_serve_becomes_the_command_and_status_passes_as_a_probe(tmp_path):
    off = environment(LLM_RECOVER="0", LLM_RECOVER_SHADOWS="nonsense", TMPDIR="/tmp")
    program = "import os; print(os.getppid())"
    result = run(
        BIN / "llm-recover", "serve", "--shadows", 3, "--", sys.executable, "-c", program, env=off
    )
    assert (result.returncode, result.stdout) == (0, f"{os.getpid()}\n")
    assert run(BIN / "llm-recover", "status", "--dir", tmp_path, env=off).returncode == 0


def test_an_engine_finds_the_programs_of_its_own_environment(scripted):
    replica = scripted(env={"PATH": os.defpath})
    search_path = psutil.Process(replica.wait_for("serving").pids[0]).environ()["PATH"]
    assert search_path == f"{BIN}:{os.defpath}"
