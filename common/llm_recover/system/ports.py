"""Finds ports for an engine that would otherwise take the same as its shadow."""

import random
import socket
from contextlib import ExitStack

from llm_recover.errors import RecoverError

BLOCK = 16
# Below the range that the kernel hands out, so that no connection takes one meanwhile.
_FIRST_PORTS = range(11_000, 15_000, BLOCK)

_claims: list[socket.socket] = []


def claim_block() -> int:
    """The first of `BLOCK` free ports on loopback. No other caller gets them while we live."""
    for first in random.SystemRandom().sample(_FIRST_PORTS, len(_FIRST_PORTS)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0llm-recover-ports-{first}")
            _try_binding(range(first, first + BLOCK))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return first
    raise RecoverError(
        f"no {BLOCK} ports in a row are free from {_FIRST_PORTS.start} to {_FIRST_PORTS.stop}"
    )


def _try_binding(ports: range) -> None:
    with ExitStack() as sockets:
        for port in ports:
            sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
