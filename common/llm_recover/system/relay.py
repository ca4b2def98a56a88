"""Passes a child's output on to ours, line by line."""

import os
import threading
from collections import deque

from llm_recover.system.outlet import Outlet

_KEPT_LINES = 500
_MAX_LINE_BYTES = 64 * 1024


class OutputRelay(threading.Thread):
    """Reads `pipe` until its end, whether or not anybody reads the outlet."""

    def __init__(self, pipe: int, outlet: Outlet, prefix: str = "") -> None:
        super().__init__(daemon=True)
        self.last_lines: deque[bytes] = deque(maxlen=_KEPT_LINES)
        self._pipe = pipe
        self._outlet = outlet
        self._prefix = prefix.encode()

    def run(self) -> None:
        with os.fdopen(self._pipe, "rb") as pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                if not line.endswith(b"\n"):
                    line += b"\n"
                self.last_lines.append(line)
                self._outlet.put(self._prefix + line)
