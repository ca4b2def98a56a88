"""What runs in the launcher of a node other than the first."""

import functools
from collections.abc import Callable
from unittest.mock import patch

import uvicorn

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline


def serve_health_privately(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """The gateway has the port, and passes on what it does not answer itself."""
    lifeline.die_on_signals()
    http_socket = lifeline.join(Role.LAUNCHER).assignment.http_socket
    with patch.object(uvicorn, "Config", functools.partial(uvicorn.Config, uds=http_socket)):
        original(*args, **kwargs)
