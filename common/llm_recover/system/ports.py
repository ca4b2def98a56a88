"""Finds ports for an engine that would otherwise take the same as its shadow."""

import random
import socket
from contextlib import ExitStack

from llm_recover.errors import RecoverError

BLOCK = 16
# Below the range that the kernel hands out, so that no connection takes one meanwhile.
FIRST_PORTS = range(11_000, 15_000, BLOCK)

_for_life: list["Block"] = []


class Block:
    """`BLOCK` free ports in a row. No other caller gets them until `close`."""

    def __init__(self) -> None:
        for first in random.SystemRandom().sample(FIRST_PORTS, len(FIRST_PORTS)):
            self._claim = socket.socket(socket.AF_UNIX)
            try:
                self._claim.bind(f"\0llm-recover-ports-{first}")
                _try_binding(range(first, first + BLOCK))
            except OSError:
                self._claim.close()
            else:
                self.first = first
                return
        raise RecoverError(
            f"no {BLOCK} ports in a row are free from {FIRST_PORTS.start} to {FIRST_PORTS.stop}"
        )

    def close(self) -> None:
        self._claim.close()


def claim_block() -> int:
    """The first port of a block that is this process's for as long as it lives."""
    _for_life.append(Block())
    return _for_life[-1].first


def _try_binding(ports: range) -> None:
    """It does not listen, so nobody can connect."""
    with ExitStack() as sockets:
        for port in ports:
            sockets.enter_context(socket.socket()).bind(("", port))
