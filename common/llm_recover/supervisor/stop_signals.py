"""The signals that stop a replica."""

import asyncio
import signal
import time

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# One request to stop often arrives twice: through the process group, and from a wrapper script.
_SAME_REQUEST_SECONDS = 1


class StopSignals:
    """The first request to stop sets `stop`, and any later one `hurry`."""

    def __init__(self, stop: asyncio.Event) -> None:
        self.hurry = asyncio.Event()
        self._stop = stop
        self._first_at: float | None = None
        for signum in _SIGNALS:
            if signum != signal.SIGHUP or signal.getsignal(signum) is not signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(signum, self._hear)

    def _hear(self) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            self._stop.set()
        elif time.monotonic() - self._first_at > _SAME_REQUEST_SECONDS:
            self.hurry.set()


def ignore_stop_signals() -> None:
    """Once all has ended, so that a late one does not change the exit status."""
    for signum in _SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
