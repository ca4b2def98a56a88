"""One contract for both backends, and the regions that are built on it."""

import ctypes
import os
import signal
import sys
from contextlib import closing, contextmanager, suppress

import pytest

from harness.servers import run
from llm_recover.errors import DeviceError, GmsError, OutOfMemoryError
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory.backend import Access, map_and_release
from llm_recover.memory.kv import KvRegion
from llm_recover.memory.weights import WeightRegion


def write(backend, address, data):
    buffer = ctypes.create_string_buffer(data, len(data))
    backend.copy(address, ctypes.addressof(buffer), len(data))
    backend.synchronize()


def read(backend, address, size):
    buffer = ctypes.create_string_buffer(size)
    backend.copy(ctypes.addressof(buffer), address, size)
    backend.synchronize()
    return buffer.raw


@contextmanager
def mapped(backend, handle, size, access=Access.READ_WRITE):
    address = backend.reserve(size)
    map_and_release(backend, address, size, handle, access)
    yield address
    backend.synchronize()
    backend.unmap(address, size)
    backend.unreserve(address, size)


def faults(backend, setup, access):
    """Whether `access` kills a fresh process, or at least poisons its use of the device."""
    code = f"""
import ctypes
from llm_recover.memory import open_backend
from llm_recover.memory.backend import *
from llm_recover.memory.kv import KvRegion
backend = open_backend({backend.device!r})
size, here = backend.granularity, ctypes.create_string_buffer(8)
{setup}
print("set up", flush=True)
{access}
backend.synchronize()
"""
    result = run(sys.executable, "-c", code)
    assert result.stdout == "set up\n", result.stderr
    return result.returncode == -signal.SIGSEGV or "DeviceError" in result.stderr


def test_a_descriptor_alone_keeps_memory_and_shares_it(backend):
    size = 2 * backend.granularity
    handle = backend.create(size)
    descriptor = backend.export_fd(handle)
    assert not os.get_inheritable(descriptor)
    with mapped(backend, handle, size) as address:
        assert address % backend.granularity == 0
        write(backend, address + size - 4, b"kept")
    with mapped(backend, backend.import_fd(descriptor), size, Access.READ) as address:
        os.close(descriptor)
        assert read(backend, address + size - 4, 4) == b"kept"


def test_zero_and_copy_touch_only_their_range(backend):
    size = backend.granularity
    with mapped(backend, backend.create(size), size) as address:
        write(backend, address, b"abcdefgh")
        backend.zero(address + 1, 2)
        backend.copy(address + 4, address, 3)
        assert read(backend, address, 8) == b"a\0\0da\0\0h"


def test_misuse_is_refused(backend):
    unit = backend.granularity
    handle, address = backend.create(2 * unit), backend.reserve(4 * unit)
    backend.map(address, 2 * unit, handle)
    misuses = {
        "an odd size": lambda: backend.create(unit + 4096),
        "an odd address": lambda: backend.map(address + 2 * unit + 4096, 2 * unit, handle),
        "mapping past the reservation": lambda: backend.map(address + 3 * unit, 2 * unit, handle),
        "mapping over a mapping": lambda: backend.map(address + unit, 2 * unit, handle),
        "mapping a part": lambda: backend.map(address + 2 * unit, unit, handle),
        "access to what is unmapped": lambda: backend.set_access(address, 4 * unit, Access.READ),
        "unmapping a part": lambda: backend.unmap(address, unit),
    }
    accepted = []  # all of them, since a run on a real GPU is hard to come by
    for name, misuse in misuses.items():
        with suppress(DeviceError):
            misuse()
            accepted.append(name)
    assert not accepted
    backend.unmap(address, 2 * unit)
    backend.release(handle)
    backend.unreserve(address, 4 * unit)


def test_too_much_is_out_of_memory(backend):
    with pytest.raises(OutOfMemoryError):
        backend.create(1 << 44)


@pytest.mark.parametrize(("access", "fault"), [("READ", True), ("READ_WRITE", False)])
def test_a_write_needs_write_access(backend, access, fault):
    setup = f"""
address = backend.reserve(size)
map_and_release(backend, address, size, backend.create(size), Access.{access})"""
    assert faults(backend, setup, "backend.copy(address, ctypes.addressof(here), 8)") == fault


@pytest.mark.parametrize(("then", "fault"), [("region.drop()", True), ("", False)])
def test_a_parked_region_cannot_be_read(backend, then, fault):
    setup = f"region = KvRegion(backend, size); region.back(); {then}"
    access = "backend.copy(ctypes.addressof(here), region.address, 8)"
    assert faults(backend, setup, access) == fault


def test_a_kv_region_comes_back_zeroed_at_the_same_address(backend, monkeypatch):
    size = 3 * backend.granularity
    create = backend.create

    def poisoned(size):
        handle = create(size)
        descriptor = backend.export_fd(handle)
        with mapped(backend, backend.import_fd(descriptor), size) as address:
            write(backend, address, b"\xff" * size)
        os.close(descriptor)
        return handle

    monkeypatch.setattr(backend, "create", poisoned)
    with closing(KvRegion(backend, size)) as region:
        address = region.address
        for _ in range(2):
            region.back()
            assert (region.backed_bytes, read(backend, address, size)) == (size, bytes(size))
            write(backend, address, b"old request")
            region.drop()
            assert region.backed_bytes == 0


def test_a_probe_backs_only_the_granules_under_its_spans(backend):
    unit = backend.granularity
    with closing(KvRegion(backend, 8 * unit)) as region:
        region.back([range(5 * unit, 5 * unit + 1), range(unit - 1, unit + 1), range(10, 20)])
        assert region.backed_bytes == 3 * unit
        assert read(backend, region.address + 5 * unit, 1) == b"\0"
        with pytest.raises(ValueError, match="outside"):
            region.back([range(9 * unit)])


def test_backing_waits_for_room_and_undoes_itself(backend, monkeypatch):
    create = backend.create
    unit, outcomes = backend.granularity, []

    def scarce(size):
        if not (outcomes and outcomes.pop(0)):
            raise OutOfMemoryError("not reclaimed yet")
        return create(size)

    monkeypatch.setattr(backend, "create", scarce)
    spans = [range(1), range(2 * unit, 3 * unit)]
    with closing(KvRegion(backend, 3 * unit)) as region:
        outcomes += [True]
        with pytest.raises(OutOfMemoryError, match="no room for the KV cache"):
            region.back(spans, timeout=0.02)
        assert region.backed_bytes == 0
        outcomes += [True, False, True, True]
        region.back(spans, timeout=20)
        assert region.backed_bytes == 2 * unit


def test_weights_come_back_at_their_addresses_unless_the_layout_differs(backend, gms):
    def lease(name, want):
        return Lease(gms.socket, SetKey(backend.device, name), want, timeout=5)

    with closing(WeightRegion(backend, lease("other", Want.WRITE))) as other:
        other.allocate(1)
        other.commit(b"manifest")
    with closing(WeightRegion(backend, lease("model", Want.WRITE))) as region:
        first, spare, last = (region.allocate(size) for size in (1, 1, backend.granularity + 1))
        region.free(spare)
        write(backend, first.address, b"first")
        write(backend, last.address, b"last")
        region.commit(b"manifest")
        region.detach()
        with pytest.raises(GmsError, match="not laid out like"):
            region.attach(lease("other", Want.READ))
        region.attach(lease("model", Want.READ))
        assert read(backend, first.address, 5) + read(backend, last.address, 4) == b"firstlast"
        assert region.size == 3 * backend.granularity
