"""A snapshot serves other containers than that of its capture, and only the same model."""

import os
import shutil
from pathlib import Path

import pytest

from harness.pods import Pod
from harness.servers import environment

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "template.txt").write_text("the template")
    (folder / "model.safetensors").write_bytes(b"weights" * 1000)
    return folder


@pytest.fixture
def start_in(start):
    def start_in(pod, *options):
        arguments = "--model", pod.model
        return start(*options, env=pod.env, via=pod.via, arguments=arguments, script=["all.kernel"])

    return start_in


@pytest.fixture
def snapshot(start_in, model, tmp_path):
    """Of a pod that is gone."""
    pod = Pod.create(tmp_path, 0, model)
    with start_in(pod) as replica:
        path = replica.wait_for_snapshot()
    pod.remove()
    return path


def test_ten_new_pods_start_from_one_snapshot(start_in, snapshot, model, store, tmp_path):
    for number in range(1, 11):
        pod = Pod.create(tmp_path, number, model)
        with start_in(pod, "--shadows", "0") as replica:
            engine = replica.wait_for("serving")
            assert engine.started_from == "snapshot", replica.log
            assert replica.http.get("/kernel").text == "the kernel"
            late = replica.http.get("/inputs", params={"late": "model.safetensors"}).json()
            assert late["late"] == "weights" * 1000
            assert str(pod.hook) in Path(f"/proc/{engine.pids[0]}/mountinfo").read_text()
        pod.remove()
    assert list(store.iterdir()) == [snapshot]


def test_an_engine_that_is_no_clone_joins_one_from_elsewhere(start_in, snapshot, model, tmp_path):
    replica = start_in(Pod.create(tmp_path, 1, model), "--shadows", "0")
    assert replica.wait_for("serving").started_from == "snapshot"
    replica.script("e2.wrong-canary")
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "gms"
    assert replica.http.get("/inputs").json() == {"template": "the template"}


@pytest.mark.parametrize("name", ["model.safetensors", "template.txt"])
def test_a_copy_with_one_other_byte_is_another_model(start_in, snapshot, model, tmp_path, name):
    before = (model / name).stat()
    (model / name).write_bytes((model / name).read_bytes()[:-1] + b"!")
    os.utime(model / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    replica = start_in(Pod.create(tmp_path, 1, model))
    assert replica.wait_for("serving").started_from == "cold"
    assert f"{name} has changed" in replica.log
    assert replica.wait_for_snapshot() != snapshot
    assert snapshot.exists()  # the other model's replicas may need it


def test_a_library_that_was_installed_again_is_known_by_its_bytes(start, tmp_path):
    (library := tmp_path / "site" / "sitecustomize.py").parent.mkdir()
    env = {"PYTHONPATH": f"{library.parent}:{environment()['PYTHONPATH']}"}
    for version, source in [(1, "cold"), (1, "snapshot"), (2, "cold")]:
        shutil.rmtree(library.parent / "__pycache__", ignore_errors=True)
        library.write_text(f"VERSION = {version}")
        with start(env=env) as replica:
            assert replica.wait_for("serving").started_from == source
            replica.wait_for_snapshot()


def test_replicas_that_start_together_share_one_snapshot(start_in, model, store, tmp_path):
    replicas = [start_in(Pod.create(tmp_path, number, model)) for number in range(3)]
    (snapshot,) = {replica.wait_for_snapshot() for replica in replicas}
    replicas[0].wait_until(lambda: list(store.iterdir()) == [snapshot])
    for replica in replicas:
        for number in (1, 2):
            replica.wait_for("parked")
            replica.kill_primary()
            replica.wait_for_recovery(number)
        assert replica.wait_for("serving").started_from == "snapshot"
