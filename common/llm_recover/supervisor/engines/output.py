"""Passes an engine's output on to ours, with its name before each line."""

import os
import sys
import threading
from collections import deque
from contextlib import suppress

_KEPT_LINES = 500
_MAX_LINE_BYTES = 64 * 1024

_stdout_lock = threading.Lock()


class OutputRelay(threading.Thread):
    """A thread, because a slow reader of our output must not stall the gateway."""

    def __init__(self, engine: str, pipe: int) -> None:
        super().__init__(daemon=True)
        self.last_lines: deque[bytes] = deque(maxlen=_KEPT_LINES)
        self._prefix = f"[{engine}] ".encode()
        self._pipe = pipe

    def run(self) -> None:
        with os.fdopen(self._pipe, "rb") as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                if not line.endswith(b"\n"):
                    line += b"\n"
                self.last_lines.append(line)
                with _stdout_lock, suppress(OSError):  # losing our reader must not stop engines
                    _write_all(self._prefix + line)


def _write_all(data: bytes) -> None:
    while data:
        written = os.write(sys.stdout.fileno(), data)
        data = data[written:]
