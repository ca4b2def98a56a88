"""Standard output and error, for a server that must never wait for their reader.

Lines wait in a bounded queue for a thread that writes them. When it is full they are dropped.
"""

import logging
import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llm_recover.system.units import MIB

logger = logging.getLogger(__name__)

STDOUT = 1
STDERR = 2

_ROOM_BYTES = 4 * MIB
_ROOM_FOR_OUR_LOG_BYTES = _ROOM_BYTES + MIB  # an engine's chatter must not crowd out a failure
_FLUSH_SECONDS = 2


class Outlet:
    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._announced_drops = 0
        self._queue = bytearray()
        self._is_writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="outlet", daemon=True).start()

    def put(self, lines: bytes, room: int = _ROOM_BYTES) -> None:
        with self._changed:
            if len(self._queue) + len(lines) > room:
                self.dropped_lines += lines.count(b"\n")
                return
            self._queue += lines
            self._changed.notify_all()

    def flush(self) -> None:
        """Gives up on a reader that has stalled."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._queue or self._is_writing), _FLUSH_SECONDS)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                batch = self._queue
                self._queue = bytearray()
                self._is_writing = True
                drops = self.dropped_lines
            unwritten = self._write(memoryview(batch))
            if unwritten:
                with self._changed:
                    self.dropped_lines += unwritten.count(b"\n")
            elif drops > self._announced_drops:
                count = drops - self._announced_drops
                self._announced_drops = drops
                logger.warning("%d lines were dropped while the log was not being read", count)

    def _write(self, data: memoryview) -> bytes:
        """Returns what could not be written, since the reader is gone or the disk is full."""
        while data:
            try:
                written = os.write(self._descriptor, data)
            except BlockingIOError:  # whoever shares the stream has made it non-blocking
                select.select([], [self._descriptor], [])
                continue
            except OSError:
                break
            data = data[written:]
        return bytes(data)


_outlets: dict[tuple[int, int], Outlet] = {}  # by file


def of(descriptor: int) -> Outlet:
    """Streams that lead to one file share an outlet, so that their lines stay whole."""
    status = os.fstat(descriptor)
    file = (status.st_dev, status.st_ino)
    if file not in _outlets:
        _outlets[file] = Outlet(descriptor)
    return _outlets[file]


def dropped_lines() -> int:
    return sum(outlet.dropped_lines for outlet in _outlets.values())


class _Handler(logging.Handler):
    def __init__(self, outlet: Outlet) -> None:
        super().__init__()
        self._outlet = outlet

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{self.format(record)}\n"
        except Exception:  # as every handler: a bad call to the log must not fail its caller
            self.handleError(record)
            return
        self._outlet.put(text.encode(errors="backslashreplace"), _ROOM_FOR_OUR_LOG_BYTES)


@contextmanager
def log_without_blocking(tag: str) -> Iterator[None]:
    """Sends the log and Python's warnings to standard error. Flushes every outlet at the end."""
    _fill_closed_streams()
    logging.basicConfig(
        level=logging.INFO,
        format=f"[{tag}] %(levelname)s %(asctime)s %(message)s",
        datefmt="%m-%d %H:%M:%S",
        handlers=[_Handler(of(STDERR))],
    )
    logging.captureWarnings(True)
    try:
        yield
    finally:
        for outlet in list(_outlets.values()):
            outlet.flush()


def _fill_closed_streams() -> None:
    """Or the next socket would get a stream's number, and with it our lines."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
