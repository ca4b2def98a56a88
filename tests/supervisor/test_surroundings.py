"""What happens around a healthy replica does it no harm, with the scriptable engine."""

import asyncio
import fnmatch
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from harness.servers import BIN, GmsServer, environment, is_alive, kill_engine, run, wait_until
from llm_recover.contract import control
from llm_recover.contract.roles import Place, Role
from llm_recover.servers.background import kill_all
from llm_recover.system import unix
from llm_recover.system.wire import AsyncChannel, Channel
from tests.support.metrics import scrape
from tests.support.shortage import without_descriptors

pytestmark = pytest.mark.slow


def open_files(pid):
    names = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # closed meanwhile
            names.append(str(link.readlink()))
    return names


def has_socket(pid):
    return any(name.startswith("socket:") for name in open_files(pid))


def test_without_descriptors_it_fails_over_and_loses_neither_gms_nor_a_rung(scripted):
    replica = scripted()
    replica.wait_for("parked")
    primary, gms = replica.wait_for("serving"), replica.status().gms.pid
    with without_descriptors(replica):
        kill_engine(primary)
        replica.wait_until(lambda: "e2 is serving" in replica.log)
    assert replica.wait_for("parked").id == "e3"
    assert (replica.answering_engine(), replica.status().gms.pid) == ("e2", gms)
    assert replica.log.count("] ERROR") == replica.log.count("e1 failed")

    with without_descriptors(replica):
        os.kill(gms, signal.SIGKILL)
    replica.wait_until(lambda: replica.status().gms.pid not in (None, gms))


def test_a_process_may_join_while_there_is_no_descriptor(scripted):
    replica = scripted("--shadows", "0", script=["e1.slow-import"])
    (server,) = replica.wait_until(lambda: [p for e in replica.engines("starting") for p in e.pids])
    replica.wait_until(lambda: has_socket(server) and replica.status().gms.pid)
    with without_descriptors(replica):
        replica.unscript("e1.slow-import")
        replica.wait_until(lambda: any(map(has_socket, children_of(server))))
    assert replica.wait_for("serving").id == "e1"


async def test_a_message_waits_until_there_is_room_for_its_descriptor(caplog):
    ours, theirs = socket.socketpair()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with theirs, closing(AsyncChannel(ours, control.SUPERVISOR)) as channel:
        Channel(theirs, control.CLIENT).send(control.GetStatus(), [theirs.fileno()])
        receiving = asyncio.create_task(channel.receive())
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            while not (caplog.records or receiving.done()):
                await asyncio.wait([receiving], timeout=0.01)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert await receiving == control.GetStatus()
        (descriptor,) = channel.take_descriptors()
        os.close(descriptor)


def children_of(pid):
    return [child.pid for child in psutil.Process(pid).children()]


@pytest.fixture
def unread(tmp_path):
    """The words that send a command's output to a pipe, and that pipe's reading end."""
    os.mkfifo(tmp_path / "pipe")
    reading = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reading, True)
    with os.fdopen(reading, "rb") as pipe:
        yield ["sh", "-c", 'exec "$@" > "$0" 2>&1', tmp_path / "pipe"], pipe


def fill_the_log(replica):
    for _ in range(5):
        replica.http.get("/chatter").raise_for_status()
    return replica.wait_until(lambda: scrape(replica)["llm_recover_log_lines_dropped_total"])


def test_a_stalled_reader_loses_lines_and_is_told_how_many(unread, scripted):
    via, pipe = unread
    replica = scripted(via=via)
    replica.wait_for("parked")
    fill_the_log(replica)
    replica.kill_primary()
    assert replica.answering_engine() == "e2"
    replica.wait_for("parked")

    lines = []
    reader = threading.Thread(target=lambda: lines.extend(pipe), daemon=True)
    reader.start()
    replica.wait_until(lambda: any(b"lines were dropped" in line for line in list(lines)))
    dropped = scrape(replica)["llm_recover_log_lines_dropped_total"]
    assert [recovery.cause for recovery in replica.status().recoveries] == ["exit"]
    assert replica.stop() == 0
    reader.join(20)
    assert sum(int(line.split()[4]) for line in lines if b"were dropped" in line) == dropped
    assert any(b"e1 failed" in line for line in lines)
    assert all(line.startswith(b"[") for line in lines)


def test_a_stalled_reader_does_not_keep_it_from_stopping(unread, scripted):
    replica = scripted("--shadows", "0", via=unread[0])
    replica.wait_for("serving")
    fill_the_log(replica)
    assert replica.stop() == 0


def test_it_serves_with_its_streams_closed(scripted):
    replica = scripted("--shadows", "0", via=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    replica.wait_for("serving")
    assert replica.http.get("/chatter").status_code == 200


@pytest.fixture
def own_tmp():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


@pytest.mark.parametrize("is_dir_chosen", [True, False])
def test_the_temporary_folder_may_be_emptied(own_tmp, scripted, tmp_path, is_dir_chosen):
    for name in ("template.txt", "late.json", "adapter_config.json", "adapter_model"):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text("pinned")
    env = {"TMPDIR": own_tmp} | ({} if is_dir_chosen else {"LLM_RECOVER_DIR": ""})
    replica = scripted(arguments=["--model", tmp_path / "model"], env=env, script=["e2.slow-start"])
    registry = own_tmp / f"llm-recover-{os.geteuid()}"
    if not is_dir_chosen:
        replica.run_dir = registry / str(replica.port)
    replica.wait_for("serving")
    replica.http.get("/adapters", params={"name": "a", "path": str(tmp_path / "model")})
    for kept in ("*/adapters.run/*/adapter_model", "*/e2.run/http.sock"):
        replica.wait_until(lambda kept=kept: fnmatch.filter(open_files(replica.pid), kept))
    gms = replica.status().gms.pid
    shutil.rmtree(tmp_path / "model")

    registry.rename(own_tmp / "removed")  # at once, so that nothing is mended halfway
    shutil.rmtree(own_tmp / "removed")
    assert httpx.get(replica.url, trust_env=False).json()["engine"] == "e1"
    replica.wait_until(lambda: list(registry.glob("*/control.sock")))
    replica.unscript("e2.slow-start")
    for successor in ("e2", "e3"):  # one began to start before, and the other afterwards
        replica.wait_for("parked")
        replica.kill_primary()
        assert replica.answering_engine() == successor
    late = replica.http.get("/inputs", params={"late": "late.json"}).json()
    assert late == {"template": "pinned", "late": "pinned"}
    assert replica.http.get("/adapters").json() == {"a": "pinned"}
    assert (replica.status().gms.pid, replica.status().alerts) == (gms, [])
    assert run(BIN / "llm-recover", "status", env=environment(TMPDIR=own_tmp)).returncode == 0
    assert replica.stop() == 0
    assert [path.name for path in registry.iterdir()] in ([], [str(replica.port)])


def test_a_shared_gms_makes_its_socket_again(gms):
    gms.socket.unlink()
    gms.wait_until(lambda: "made again" in gms.log)
    assert gms.sets() == []


def test_an_engine_that_has_not_joined_ends_with_a_killed_supervisor(scripted, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        f"if {control.ENGINE_VARIABLE!r} in os.environ:\n"
        "    os.fork()\n"
        "    os.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    replica = scripted(env={"PYTHONPATH": f"{tmp_path}:{environment()['PYTHONPATH']}"})

    def both():
        stopped = [p for p in replica.processes() if p.status() == psutil.STATUS_STOPPED]
        return stopped if len(stopped) == 2 else None

    importing = replica.wait_until(both)
    replica.process.kill()
    try:
        wait_until(lambda: not any(is_alive(process.pid) for process in importing))
    finally:
        kill_all(importing)


def test_a_process_of_no_engine_cannot_join_one(scripted):
    replica = scripted("--shadows", "0")
    before = replica.wait_for("serving")
    sock = unix.connect(replica.run_dir / "control.sock", 20)
    with closing(Channel(sock, control.CLIENT)) as channel:
        channel.send(control.Join("e1", Role.WORKER, Place(), []))
        with pytest.raises(ConnectionResetError):
            channel.receive()
    assert replica.wait_for("serving") == before


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_doubled_stop_signal_drains_and_a_later_one_does_not(scripted, background, signum):
    replica = scripted("--shadows", "0", script=["e1.slow-answer", "e1.livelock"])
    replica.wait_for("serving")
    finishing = background(replica.answering_engine)
    endless = background(replica.http.post, "/generate?seconds=1")
    replica.wait_for_count("started", 2)
    replica.process.send_signal(signal.SIGHUP)
    replica.process.send_signal(signum)
    replica.wait_until(lambda: replica.status().state == "stopping")
    replica.unscript("e1.slow-answer")
    assert finishing.result() == "e1"
    wait_until(lambda: replica.process.terminate() or endless.done(), interval=0.1)
    assert endless.result().status_code == 503


def test_a_failure_waits_for_a_shared_gms_to_return(scripted, gms, background):
    replica = scripted("--shadows", "0", "--gms-socket", gms.socket)
    replica.wait_until(lambda: (status := replica.status()) and status.gms.committed_bytes)
    gms.process.kill()
    replica.wait_for_alert()
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    held = background(replica.answering_engine)
    with GmsServer(gms.directory):
        assert (held.result(), replica.wait_for_recovery().path) == ("e2", "gms")


def test_it_waits_no_longer_than_requests_do(scripted, gms):
    replica = scripted("--shadows", "0", "--gms-socket", gms.socket, "--hold-timeout", "0.5")
    replica.wait_for("serving")
    gms.process.kill()
    replica.kill_primary()
    assert replica.process.wait(20) == 1
    replica.wait_for_log("cannot reach GMS")


@pytest.mark.parametrize(
    "method",
    [
        "engines.hangs.HangWatch._look",
        "engines.handle.EngineHandle._receive",
        "engines.process_tree.OutputRelay.run",
    ],
)
def test_a_bug_in_background_work_ends_the_replica_with_its_traceback(scripted, method):
    owner, _, name = method.rpartition(".")
    module = f"llm_recover.supervisor.{owner.rpartition('.')[0]}"
    plant = f"import {module}; llm_recover.supervisor.{owner}.{name} = lambda *_: 1 / 0"
    run_command = "import sys; from llm_recover.cli.main import app; app(sys.argv[2:])"
    replica = scripted(via=[sys.executable, "-c", f"{plant}; {run_command}"])
    assert replica.process.wait(60) == 1
    replica.wait_for_log("ZeroDivisionError")
