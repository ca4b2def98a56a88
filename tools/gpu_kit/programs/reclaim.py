"""`SIZE`: from the SIGKILL of a process with a KV cache, until another has those pages."""

import signal
import sys
import time
from multiprocessing.connection import Connection

import torch

from gpu_kit.programs.common import Victim, free_bytes, print_result, require_room
from llm_recover.pytorch import ParkableBuffer
from small_engine.settings import parse_size

_TIMEOUT_SECONDS = 30


def hold(connection: Connection, size: int) -> None:
    cache = ParkableBuffer(size, "cuda")
    cache.back()
    cache.tensor[-1:].fill_(1)
    torch.cuda.synchronize()
    connection.send("holding")
    signal.pause()


def measure(size: int) -> dict[str, float]:
    require_room(size)
    cache = ParkableBuffer(size, "cuda")
    began = time.perf_counter()
    cache.back()
    with_room = time.perf_counter() - began
    cache.park()

    holder = Victim(hold, size)
    holder.receive()
    # Fill the GPU, as an engine would, so that the cache fits only in what the holder frees.
    ballast = torch.empty(max(free_bytes() - size // 2, 0), dtype=torch.uint8, device="cuda")
    killed_at = holder.kill()
    cache.back(timeout=_TIMEOUT_SECONDS)
    backed_at = time.perf_counter()
    if cache.tensor[-1].item():
        sys.exit("the new pages are not zeroed")
    return {
        "seconds": backed_at - killed_at,
        "exit_seconds": holder.exited_at() - killed_at,
        "back_with_room_seconds": with_room,
        "ballast_bytes": ballast.nbytes,
    }


if __name__ == "__main__":
    print_result(measure(parse_size(sys.argv[1])))
