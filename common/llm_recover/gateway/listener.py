"""The public socket, opened as the stock engine would have opened it."""

import socket
from pathlib import Path

from llm_recover.contract.plugin import Endpoint
from llm_recover.errors import UsageError
from llm_recover.system import unix


def open_socket(endpoint: Endpoint) -> socket.socket:
    if endpoint.unix_path:
        return unix.bind(Path(endpoint.unix_path))
    is_ipv6 = ":" in endpoint.host
    # Not socket.create_server, which always overrides the system's choice for IPv6.
    sock = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_ipv6 and endpoint.ipv6_only:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind((endpoint.host, endpoint.port))
        sock.listen()
    except (OSError, OverflowError) as error:
        sock.close()
        raise UsageError(f"cannot listen on {endpoint}: {error}") from error
    return sock
