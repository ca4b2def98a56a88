"""Real CRIU, with the scriptable engine."""

import http.server
import json
import os
import resource
import shutil
import socket
import sys
import threading

import pytest

from harness import chaos
from harness.scriptable_engine.command import MODULE
from harness.servers import BIN, environment, free_port, is_alive, kill_engine, run, wait_until
from harness.snapshots import flip_bit, snapshot_variables
from llm_recover.errors import UsageError
from llm_recover.snapshot.process.criu import Criu
from llm_recover.system import unix
from tests.support.shortage import without_descriptors

pytestmark = pytest.mark.slow


def cli(store, *arguments):
    return run(
        BIN / "llm-recover", "snapshot", *arguments, env=environment(**snapshot_variables(store))
    )


def test_each_used_shadow_is_replaced_by_a_clone_with_an_identity_of_its_own(start, tmp_path):
    too_long_for_a_socket = tmp_path / ("long" * 30)
    replica = start(script=["all.semaphore"], directory=too_long_for_a_socket)
    snapshot = replica.wait_for_snapshot()
    answer, identities = replica.http.post("/generate").text, []
    for number in range(1, 4):
        shadow = replica.wait_for("parked")
        assert shadow.started_from == ("gms" if number == 1 else "snapshot")
        replica.kill_primary()
        assert replica.wait_for_recovery(number).path == "shadow"
        assert replica.http.post("/generate").text == answer
        identities.append(replica.http.get("/identity").json())
    assert [identity["engine"] for identity in identities] == ["e2", "e3", "e4"]
    assert len({identity["random"] for identity in identities}) == 3
    replica.wait_until(lambda: "[e4] e4 writes a line" in replica.log)
    assert all(path.stat().st_mode & 0o077 == 0 for path in [snapshot, *snapshot.iterdir()])
    processes = replica.processes()
    assert replica.stop() == 0
    assert not [process for process in processes if process.is_running()]


def test_without_a_shadow_a_failure_takes_the_snapshot_rung_and_then_the_next(start, script_dir):
    replica = start("--shadows", "0")
    replica.wait_for_snapshot()
    replica.wait_until(lambda: [engine.id for engine in replica.status().engines] == ["e1"])
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "snapshot"
    assert replica.answering_engine() == "e3"
    replica.script("e4.wrong-canary")
    replica.kill_primary()
    assert replica.wait_for_recovery(2).path == "gms"


def test_the_next_starts_refill_gms_and_share_the_snapshot(start, stored, store, gms):
    first = start("--gms-socket", gms.socket)
    assert first.wait_for("serving").started_from == "snapshot"
    second = start("--gms-socket", gms.socket, via=chaos.OWN_DEV_SHM)  # other mounts
    assert second.wait_for("serving").started_from == "snapshot"
    assert second.wait_for("parked").started_from == "snapshot"
    assert first.http.post("/generate").text == second.http.post("/generate").text
    assert len(gms.sets()) == 1
    assert list(store.iterdir()) == [stored]
    assert "in use" in cli(store, "prune", "--all").stdout


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("images.data", lambda path: flip_bit(path, 0.9)),
        ("weights-0.data", lambda path: flip_bit(path, 0.9)),
        ("images.index", lambda path: flip_bit(path, 0.5)),
        ("manifest.json", truncate),
    ],
)
def test_a_damaged_snapshot_never_serves_and_is_replaced(start, stored, store, name, damage):
    damage(stored / name)
    assert cli(store, "verify").returncode == 1
    replica = start()
    assert replica.wait_for("serving").started_from == "cold"
    replica.wait_for_log("will be replaced")
    replica.wait_for_log("damaged")
    replacement = replica.wait_for_snapshot()
    replica.wait_until(lambda: list(store.iterdir()) == [replacement])


def test_a_stale_snapshot_says_why(start, stored, store, script_dir):
    (script_dir / "model.bin").write_text("a fine-tune")
    assert "model.bin has changed" in json.loads(cli(store, "list", "--json").stdout)[-1]["problem"]
    replica = start()
    assert replica.wait_for("serving").started_from == "cold"
    replica.wait_for_log("model.bin has changed")
    with start("--shadows", "0", env={"ANYTHING": "1"}) as other:
        other.wait_for("serving")
        other.wait_for_log("the variable ANYTHING differed")


def test_a_library_that_changes_under_a_running_replica_stops_its_restores(start, tmp_path):
    (library := tmp_path / "site" / "sitecustomize.py").parent.mkdir()
    library.write_text("VERSION = 1")
    replica = start(
        "--shadows", "0", env={"PYTHONPATH": f"{library.parent}:{environment()['PYTHONPATH']}"}
    )
    replica.wait_for_snapshot()
    replica.wait_until(lambda: len(replica.status().engines) == 1)
    library.write_text("VERSION = 22")
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "gms"
    replica.wait_for_log("sitecustomize.py has changed")


def test_a_kill_or_a_full_disk_during_capture_leaves_the_previous_snapshot(start, stored, store):
    other = {"VLLM_ANYTHING": "1"}
    killed = start(env=other, script=["e2.slow-save"])
    killed.wait_until(lambda: list(store.glob(".unfinished-*/images.index")))
    pids = [process.pid for process in killed.processes()]
    killed.process.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    killed.unscript("e2.slow-save")

    full = start(env=other, script=["e2.slow-release"])
    full.wait_until(lambda: (s := full.status()) and s.snapshot.state == "capturing")
    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    full.unscript("e2.slow-release")
    assert "File too large" in full.wait_for_alert()
    assert full.wait_for("parked").id == "e2"
    assert list(store.iterdir()) == [stored]
    assert cli(store, "verify").stdout == f"{stored.name}: whole\n"


@pytest.mark.parametrize("moment", ["slow-release", "slow-resume", "slow-save"])
def test_a_shadow_takes_over_in_the_middle_of_its_capture(start, moment):
    replica = start(script=[f"e2.{moment}"])
    replica.wait_until(lambda: (s := replica.status()) and s.snapshot.state == "capturing")
    if moment != "slow-release":
        replica.wait_until(lambda: replica.status().snapshot.captured_bytes)
    replica.kill_primary()
    replica.wait_until(lambda: "e1 failed" in replica.log)
    if moment != "slow-save":
        replica.unscript(f"e2.{moment}")
    assert (replica.wait_for_recovery().path, replica.answering_engine()) == ("shadow", "e2")
    (replica.script_dir / f"e2.{moment}").unlink(missing_ok=True)
    replica.wait_for_snapshot()


def test_a_shadow_that_dies_in_its_capture_is_replaced(start, store):
    replica = start(script=["e2.slow-save"])
    replica.wait_until(lambda: list(store.glob(".unfinished-*/images.index")))
    kill_engine(replica.wait_for("parked"))
    snapshot = replica.wait_for_snapshot()
    assert list(store.iterdir()) == [snapshot]
    assert replica.status().recoveries == []


def test_a_descriptor_that_would_stop_the_dump_is_named(start, script_dir):
    with unix.listen_privately(script_dir / "outside.sock"):
        replica = start()
        alert = replica.wait_for_alert()
        assert "is a connection to" in alert
        assert "outside.sock" in alert
        assert replica.wait_for("parked").id == "e2"


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"an image")


def test_engines_reach_servers_outside_before_and_after_a_restore(start, script_dir):
    with http.server.ThreadingHTTPServer(("127.0.0.1", free_port()), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (script_dir / "connect-to-port").write_text(str(server.server_port))
        replica = start()
        replica.wait_for_snapshot()
        for number in (1, 2):
            replica.wait_for("parked")
            replica.kill_primary()
            replica.wait_for_recovery(number)
            url = f"http://127.0.0.1:{server.server_port}/"
            assert replica.http.get("/fetch", params={"url": url}).text == "an image"
        assert replica.wait_for("serving").started_from == "snapshot"
        server.shutdown()


def test_the_commands(criu, store, script_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        engine = [sys.executable, "-m", MODULE, "--port", port, "--script", script_dir]
        created = cli(store, "create", "--no-snapshot-compression", "--", *engine)
    (snapshot,) = store.iterdir()
    assert created.stdout == f"{snapshot}\n", created.stderr
    assert "usable" in cli(store, "list").stdout
    assert "Model: scripted, 1 rank(s)" in cli(store, "inspect", snapshot.name[:4]).stdout
    images = json.loads(cli(store, "inspect", "--json").stdout)["images"]["archive"]
    assert images["size"] == images["stored_size"] == (snapshot / "images.data").stat().st_size
    assert cli(store, "prune").stdout == ""
    (snapshot / "images.index").unlink()
    assert cli(store, "prune").stdout == f"{snapshot.name}: removed\n"
    assert "has no snapshot" in cli(store, "inspect").stderr


def test_what_cannot_work_fails_at_start_with_the_remedy(start, store, tmp_path, criu):
    (old := tmp_path / "criu").write_text("#!/bin/sh\necho Version: 3.17.1\n")
    old.chmod(0o755)
    (tmp_path / "pasta").symlink_to(old)
    (public := tmp_path / "public").mkdir()
    public.chmod(0o777)
    for options, message in [
        (["--criu", tmp_path / "absent"], "`make criu`"),
        (["--criu", old], "CRIU 4.2 or later"),
        (["--snapshot-dir", public], "nobody else may be able to write it"),
        (["--snapshot-dir", "/dev/shm/snapshots"], "a /dev/shm of its own"),
    ]:
        replica = start(*options)
        assert replica.process.wait(20) == 2
        replica.wait_for_log(message)


async def test_without_root_the_remedy_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(UsageError, match="snapshots need root"):
        await Criu.find(None, tmp_path)


def test_a_short_chaos(start):
    report = chaos.unleash(
        start("--hang-timeout", "3", via=chaos.OWN_DEV_SHM), chaos.Scriptable(), faults=15, seed=1
    )
    assert (report.problems(), report.faults.total()) == ([], 15)
    assert report.recoveries


def test_a_restore_outlasts_a_lack_of_descriptors_and_a_removed_directory(start):
    replica = start("--shadows", "0")
    replica.wait_for_snapshot()
    replica.wait_until(lambda: [engine.id for engine in replica.status().engines] == ["e1"])
    primary = replica.wait_for("serving")
    with without_descriptors(replica):
        shutil.rmtree(replica.run_dir)
        kill_engine(primary)
        replica.wait_until(lambda: "e1 failed" in replica.log)
    replica.wait_until(replica.status)
    assert replica.wait_for_recovery().path == "snapshot"
    assert replica.answering_engine() == "e3"
