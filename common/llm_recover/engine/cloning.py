"""What each process of an engine does before its capture, and what makes a clone its own."""

import gc
import linecache
import os
import random
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_recover.contract.control import WAKE_SOCKETS
from llm_recover.system import libc, unix


def prune() -> None:
    linecache.clearcache()
    gc.collect()
    libc.trim_heap()


@contextmanager
def wake_socket(scratch: Path) -> Iterator[socket.socket]:
    """A listening socket can be captured, unlike a connection to the supervisor."""
    path = scratch / WAKE_SOCKETS.replace("*", str(os.getpid()))
    with unix.listen_privately(path) as listener:
        listener.setblocking(True)
        yield listener
    path.unlink()


def reseed(seed: int) -> None:
    """Otherwise all clones would sample the same tokens, and open TLS with the same secrets."""
    ssl.RAND_add(os.urandom(32), 32)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
