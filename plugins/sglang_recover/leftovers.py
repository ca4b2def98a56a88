"""Names the files that a killed engine would leave behind."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang.srt.managers.load_snapshot import pushed_counts_path, shm_path_for, unsent_counts_path

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline

if TYPE_CHECKING:
    from sglang.srt.server_args import PortArgs


def report(original: Callable[..., PortArgs], *args: object, **kwargs: object) -> PortArgs:
    """In a process that has joined already."""
    ports = original(*args, **kwargs)
    line = lifeline.join(Role.SERVER)
    for path_of in (shm_path_for, pushed_counts_path, unsent_counts_path):
        line.report_leftover(path_of(ports.instance_id))
    for address in vars(ports).values():
        if isinstance(address, str) and address.startswith("ipc://"):
            line.report_leftover(address.removeprefix("ipc://"))
    return ports
