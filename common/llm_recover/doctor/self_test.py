"""The two processes of the self-test: `write SOCKET DEVICE` and `read SOCKET DEVICE WRITER`.

The writer commits a pattern to GMS and waits. The reader maps it, kills the process WRITER, and
checks that the pattern outlives that. It prints how long each step took, or ends with an error.
"""

import asyncio
import ctypes
import os
import random
import signal
import sys
import time
from pathlib import Path

from llm_recover.errors import OutOfMemoryError, RecoverError
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.backend import Backend
from llm_recover.memory.kv import KvRegion
from llm_recover.memory.weights import WeightRegion
from llm_recover.system.processes import wait_for_exit
from llm_recover.system.units import MIB

COMMITTED = "committed"
EXIT_NO_ROOM = 3
_SIZE = 16 * MIB


def _pattern() -> bytes:
    return random.Random(0).randbytes(_SIZE)


def _lease(socket: str, device: str, want: Want) -> Lease:
    return Lease(Path(socket), SetKey(device, "self-test"), want, 0)


def _expect(backend: Backend, address: int, expected: bytes, when: str) -> None:
    found = ctypes.create_string_buffer(_SIZE)
    backend.copy(ctypes.addressof(found), address, _SIZE)
    backend.synchronize()
    if found.raw != expected:
        raise RecoverError(f"the memory holds other bytes {when}")


def write(socket: str, device: str) -> None:
    region = WeightRegion(open_backend(device), _lease(socket, device, Want.WRITE))
    source = ctypes.create_string_buffer(_pattern(), _SIZE)
    slab = region.allocate(_SIZE)
    region.backend.copy(slab.address, ctypes.addressof(source), _SIZE)
    region.commit(b"self-test")
    print(COMMITTED, flush=True)
    signal.pause()


def read(socket: str, device: str, writer: str) -> None:
    backend = open_backend(device)
    pattern = _pattern()
    took = []
    backend.synchronize()  # creates the context, which is no part of any step
    began = time.perf_counter()

    def done(step: str) -> None:
        nonlocal began
        took.append(f"{step} {(time.perf_counter() - began) * 1000:.0f} ms")
        began = time.perf_counter()

    region = WeightRegion(backend, _lease(socket, device, Want.READ))
    (slab,) = region.slabs.values()
    _expect(backend, slab.address, pattern, "in a second process")
    done("share")
    os.kill(int(writer), signal.SIGKILL)
    asyncio.run(wait_for_exit(int(writer)))
    _expect(backend, slab.address, pattern, "after its writer was killed")
    done("kill")
    region.detach()
    region.attach(_lease(socket, device, Want.READ))
    _expect(backend, slab.address, pattern, "after it was mapped again")
    done("remap")
    cache = KvRegion(backend, _SIZE)
    cache.back()
    _expect(backend, cache.address, bytes(_SIZE), "than zeros in a new KV cache")
    done("back a cache")
    print(", ".join(took))


if __name__ == "__main__":
    try:
        if sys.argv[1] == "write":
            write(*sys.argv[2:])
        else:
            read(*sys.argv[2:])
    except RecoverError as error:
        print(error)
        sys.exit(EXIT_NO_ROOM if isinstance(error, OutOfMemoryError) else 1)
