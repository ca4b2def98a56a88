"""Whether a process runs under a supervisor, and how a serve command comes to have one."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from llm_recover import early
from llm_recover.contract import control


def is_supervised() -> bool:
    return control.ENGINE_VARIABLE in os.environ


def control_socket() -> Path:
    return Path(os.environ[control.SOCKET_VARIABLE])


def hand_over_to_supervisor() -> NoReturn:
    """Become the supervisor of the command that started this process."""
    sys.stdout.flush()
    sys.stderr.flush()
    early.become_supervisor(_environment_at_start())


def _environment_at_start() -> Mapping[bytes, bytes]:
    """Without what importing the engine has added, which would make snapshots differ."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
    if not all(entry.find(b"=") > 0 for entry in entries):  # a new process title overwrites it
        return os.environb
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries)}
