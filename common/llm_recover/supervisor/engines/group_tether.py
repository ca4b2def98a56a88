"""Ends an engine's process group with the supervisor. It covers those that have yet to join."""

import fcntl
import os
import signal

from llm_recover.system.processes import tether
from llm_recover.system.wire import close_all


class GroupTether:
    """The group's leader must inherit `reading_end`."""

    def __init__(self) -> None:
        self.reading_end, self._writing_end = os.pipe()

    def tie(self, leader: int = 0) -> None:
        """By default in the leader, before its exec. Its copy of the other end is still open."""
        tether(self.reading_end, -(leader or os.getpid()))

    def spare_trackers(self) -> None:
        """Python's resource tracker ignores SIGTERM, and so lives on to clean /dev/shm."""
        fcntl.fcntl(self.reading_end, fcntl.F_SETSIG, signal.SIGTERM)

    def close(self) -> None:
        close_all([self.reading_end, self._writing_end])
