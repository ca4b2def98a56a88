"""A real gms-server, with host memory."""

import asyncio
import ctypes
import json
import os
import random
import shutil
import socket
import struct
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import psutil
import pytest

from gms_server.session import Session
from gms_server.store import Claim, SetStore
from harness.servers import BIN, GmsServer, run, wait_until
from llm_recover.errors import GmsError, OutOfMemoryError
from llm_recover.gms import client, protocol
from llm_recover.gms.client import Lease
from llm_recover.gms.fingerprint import files_identity, fingerprint
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory.host import HOST, HostBackend
from llm_recover.memory.weights import WeightRegion
from llm_recover.system import unix
from llm_recover.system.wire import MAX_MESSAGE_BYTES, AsyncChannel, Channel

KEY = SetKey(HOST, "model")
PAGE = HostBackend.granularity


def lease(gms, want, key=KEY, timeout=0):
    return Lease(gms.socket, key, want, timeout)


def publish(gms, key=KEY, content=b"weights"):
    region = WeightRegion(HostBackend(), lease(gms, Want.WRITE, key, timeout=5))
    ctypes.memmove(region.allocate(PAGE).address, content, len(content))
    region.commit(b"manifest")
    return region


def read(gms, key=KEY):
    with closing(WeightRegion(HostBackend(), lease(gms, Want.READ, key))) as region:
        return ctypes.string_at(region.slabs[0].address)


def connect(gms):
    return closing(Channel(unix.connect(gms.socket, 5), protocol.CLIENT))


def frame(body):
    return struct.pack(">I", len(body)) + body


def descriptors(pid):
    """Pairs of number and target, so that a reused number counts as new."""
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # closed since the listing
            found.add((descriptor.name, str(descriptor.readlink())))
    return found


def memfds(gms):
    return sum("memfd" in target for _, target in descriptors(gms.pid))


def test_readers_wait_for_the_commit_and_writers_for_the_last_reader(gms, background):
    with closing(lease(gms, Want.EITHER)) as writer:
        assert writer.writable
        with pytest.raises(GmsError, match=r"within 0\.05 s: the set is writing"):
            lease(gms, Want.EITHER, timeout=0.05)
        readers = [background(lease, gms, want, timeout=20) for want in (Want.READ, Want.EITHER)]
        writer.commit(b"manifest")
        readers = [reader.result() for reader in readers]
    assert [(r.writable, r.manifest) for r in readers] == [(False, b"manifest")] * 2
    rewriter = background(lease, gms, Want.WRITE, timeout=20)
    readers.pop().close()
    with pytest.raises(GmsError, match="the set is committed"):
        lease(gms, Want.WRITE)
    assert not rewriter.done()
    readers.pop().close()
    with closing(rewriter.result()) as second:
        assert (second.writable, second.manifest) == (True, b"")


def test_a_writer_that_dies_before_commit_leaves_nothing(gms):
    dying = f"""
import os, pathlib
from llm_recover.gms.client import *
lease = Lease(pathlib.Path({str(gms.socket)!r}), SetKey("host", "model"), Want.WRITE, 0)
lease.allocate({PAGE})
os.kill(os.getpid(), 9)
"""
    assert run(sys.executable, "-c", dying).returncode == -9
    wait_until(lambda: gms.sets() == [])
    assert memfds(gms) == 0


def test_a_waiting_writer_that_hangs_up_does_not_empty_the_set(gms):
    with closing(publish(gms)), connect(gms) as impatient:
        impatient.send(protocol.Acquire(KEY, Want.WRITE, 60))
        impatient.socket.shutdown(socket.SHUT_WR)
        assert isinstance(impatient.receive(), protocol.Refused)
    assert read(gms) == b"weights"


def test_thousands_of_allocations_and_none_mapped_by_gms(gms):
    with closing(WeightRegion(HostBackend(), lease(gms, Want.WRITE))) as writer:
        for number in range(3000):
            ctypes.c_int.from_address(writer.allocate(PAGE).address).value = number
        writer.commit(b"")
    before = descriptors(os.getpid())
    with closing(WeightRegion(HostBackend(), lease(gms, Want.READ))) as reader:
        values = [ctypes.c_int.from_address(s.address).value for s in reader.slabs.values()]
        assert values == list(range(3000))
        assert len(descriptors(os.getpid()) - before) == 1  # the lease's
    assert memfds(gms) == 3000
    assert "memfd" not in Path(f"/proc/{gms.pid}/maps").read_text()


def test_only_the_writer_changes_a_set(gms):
    with closing(publish(gms)), closing(lease(gms, Want.READ)) as reader:
        for misuse in (lambda: reader.allocate(PAGE), lambda: reader.free(0)):
            with pytest.raises(GmsError, match="needs the write lease"):
                misuse()
        with pytest.raises(GmsError, match="needs the write lease"):
            reader.commit(b"other")
    assert read(gms) == b"weights"


def test_a_refused_allocation_costs_the_writer_nothing_else(gms):
    with closing(lease(gms, Want.WRITE)) as writer:
        with pytest.raises(GmsError, match="multiple"):
            writer.allocate(PAGE + 1)
        with pytest.raises(OutOfMemoryError):
            writer.allocate(1 << 47)
        with pytest.raises(GmsError, match="no allocation 9"):
            writer.free(9)
        os.close(writer.allocate(PAGE)[1])
        writer.commit(b"")
    assert [held.size for held in gms.sets()] == [PAGE]


def test_only_unleased_sets_are_evicted(gms):
    idle, other = SetKey(HOST, "idle"), SetKey(HOST, "other")
    for key in (idle, other):
        publish(gms, key).close()
    with closing(publish(gms)):
        wait_until(lambda: [held.readers for held in gms.sets()] == [0, 0, 1])
        evict = [BIN / "gms-server", "evict", "--socket", gms.socket]
        assert "still leased" in run(*evict, "model").stderr
        assert "idle" in run(*evict, "id").stdout
        listed = run(BIN / "gms-server", "list", "--socket", gms.socket, "--json")
        assert [held["key"]["fingerprint"] for held in json.loads(listed.stdout)] == [
            "other",
            "model",
        ]
        assert [held.key for held in client.evict(gms.socket)] == [other]
        assert memfds(gms) == 1


def test_unleased_sets_make_way_when_memory_runs_out(monkeypatch):
    store, create = SetStore(), HostBackend.create

    def create_two_at_most(backend, size):
        if sum(held.allocations for held in store.describe()) == 2:
            raise OutOfMemoryError("full")
        return create(backend, size)

    monkeypatch.setattr(HostBackend, "create", create_two_at_most)

    def load(name):
        claim = Claim(SetKey(HOST, name), "")
        store.request(claim, Want.WRITE)
        os.close(store.allocate(claim, PAGE)[1])
        store.commit(claim, b"")
        return claim

    load("leased")
    store.leave(load("idle"))
    load("new")
    assert [held.key.fingerprint for held in store.describe()] == ["leased", "new"]
    with pytest.raises(OutOfMemoryError):
        load("one too many")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (frame(b"\xc1"), "malformed"),
        (frame(b""), "malformed"),
        (frame(b"\x92\x01" + b"\x91" * 100_000), "malformed"),
        (frame(msgspec.msgpack.encode([1, {"type": "Unheard"}])), "malformed"),
        (frame(msgspec.msgpack.encode([1, {"type": "Allocate", "size": -1}])), "malformed"),
        (frame(msgspec.msgpack.encode([99, {"type": "ListSets"}])), "version 99"),
        (struct.pack(">I", MAX_MESSAGE_BYTES + 1), "exceeds the limit"),
    ],
    ids=["invalid", "empty", "nested", "unknown", "negative", "version", "oversized"],
)
def test_a_bad_client_is_told_why_and_harms_no_other(gms, data, reason):
    with closing(publish(gms)):
        with connect(gms) as bad:
            bad.socket.sendall(data)
            assert reason in bad.receive().reason
        assert read(gms) == b"weights"


def test_mutated_requests_and_stray_descriptors_leave_gms_whole(gms):
    chance = random.Random(0)
    valid = protocol.CLIENT.encode(protocol.Acquire(SetKey(HOST, "fuzz"), Want.READ, 0))
    with closing(publish(gms)):
        for _ in range(300):
            data = bytearray(valid)
            data[chance.randrange(4, len(data))] = chance.randrange(256)
            with connect(gms) as channel:
                stray = os.memfd_create("stray")
                socket.send_fds(channel.socket, [data], [stray])
                os.close(stray)
                channel.socket.shutdown(socket.SHUT_WR)
                assert isinstance(channel.receive(), protocol.Refused)
        assert read(gms) == b"weights"
        wait_until(lambda: psutil.Process(gms.pid).num_fds() < 12)
    assert "Traceback" not in gms.log


@pytest.mark.parametrize("sent", [b"", b"\0\0\0\x09half"])
async def test_a_stalled_client_is_told_and_dropped(sent):
    ours, theirs = socket.socketpair()
    ours.sendall(sent)
    await Session(SetStore(), theirs, stall=0.05).run()
    with closing(AsyncChannel(ours, protocol.CLIENT)) as channel:
        assert (await channel.receive()).code == "timeout"


async def test_a_writer_that_never_reads_its_replies_loses_its_lease():
    store, (ours, theirs) = SetStore(), socket.socketpair()
    with ours:
        ours.sendall(protocol.CLIENT.encode(protocol.Acquire(KEY, Want.WRITE, 0)))
        ours.sendall(protocol.CLIENT.encode(protocol.ListSets()) * 5000)
        await asyncio.wait_for(Session(store, theirs, stall=0.05).run(), 10)
    assert store.describe() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_refused_even_if_the_socket_lets_them_in():
    with tempfile.TemporaryDirectory() as name, GmsServer(Path(name)) as gms:
        assert gms.socket.stat().st_mode & 0o777 == 0o600
        Path(name).chmod(0o755)
        gms.socket.chmod(0o666)
        os.seteuid(65534)
        try:
            with pytest.raises(GmsError, match="not uid 65534"):
                gms.sets()
        finally:
            os.seteuid(0)


def test_the_socket_is_taken_over_only_from_a_dead_server(gms, tmp_path):
    serve = [BIN / "gms-server", "--socket"]
    assert "already listening" in run(*serve, gms.socket).stderr
    assert "not a socket" in run(*serve, gms.log_path).stderr
    gms.process.kill()
    gms.process.wait()
    with GmsServer(gms.directory) as again:
        assert again.sets() == []
    assert not gms.socket.exists()


def test_a_confined_server_refuses_other_devices(tmp_path):
    with GmsServer(tmp_path, "--device", HOST) as gms:
        with pytest.raises(GmsError, match="serves only host"):
            lease(gms, Want.WRITE, SetKey("GPU-other", "model"))
        with pytest.raises(GmsError, match=r"none of .* serves GPU-other"):
            client.server_for([gms.socket], "GPU-other")
        assert client.server_for([gms.socket], HOST) == gms.socket


def test_a_checkpoint_changed_with_its_size_and_time_kept_has_a_new_identity(tmp_path):
    file, copy = tmp_path / "model.safetensors", tmp_path / "copy"
    file.write_bytes(b"old")
    before = files_identity([file])
    assert files_identity([file]) == before
    shutil.copy2(file, copy)

    def overwritten():  # repeated, because file times tick coarsely
        file.write_bytes(b"new")
        shutil.copystat(copy, file)
        return files_identity([file]) != before

    wait_until(overwritten, timeout=1)


def test_a_fingerprint_follows_values_and_not_their_order():
    assert fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2, "a": 1})
    assert fingerprint({"a": 1, "b": 2}) != fingerprint({"a": 2, "b": 1})


def test_a_condemned_set_frees_its_name_at_once_and_its_pages_with_its_last_reader(gms):
    with closing(publish(gms, content=b"corrupt")) as old, closing(lease(gms, Want.READ)) as finder:
        finder.condemn()
        with closing(publish(gms, content=b"fresh")):
            assert sorted(held.state for held in gms.sets()) == ["committed", "condemned"]
            assert (read(gms), ctypes.string_at(old.slabs[0].address)) == (b"fresh", b"corrupt")
    wait_until(lambda: [held.state for held in gms.sets()] == ["committed"])


def test_an_allocation_can_have_a_chosen_id_but_only_once(gms):
    with closing(lease(gms, Want.WRITE)) as writer:
        os.close(writer.allocate(PAGE, wanted_id=7)[1])
        os.close(writer.allocate(PAGE)[1])
        with pytest.raises(GmsError, match="already has an allocation 7"):
            writer.allocate(PAGE, wanted_id=7)
        assert list(writer.sizes) == [7, 8]
