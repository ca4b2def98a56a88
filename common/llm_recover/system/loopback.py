"""Who is at the other end of a TCP connection within this machine."""

import os
import socket
import struct
from pathlib import Path

_ESTABLISHED = "01"


def is_own_user(theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    """It blocks, while the kernel lists every connection."""
    is_ipv6 = ":" in ours[0]
    wanted = [_as_listed(theirs, is_ipv6), _as_listed(ours, is_ipv6), _ESTABLISHED]
    with Path("/proc/thread-self/net", "tcp6" if is_ipv6 else "tcp").open() as table:
        for fields in map(str.split, table):
            if fields[1:4] == wanted:
                uid = int(fields[7])
                has_owner = fields[9] != "0"  # one that no process holds is listed as root's
                return has_owner and uid in (0, os.geteuid())
    return False


def _as_listed(address: tuple[str, int], is_ipv6: bool) -> str:
    packed = socket.inet_pton(socket.AF_INET6 if is_ipv6 else socket.AF_INET, address[0])
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed))
    return f"{words}:{address[1]:04X}"
