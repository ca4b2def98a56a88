"""Named streams of bytes in a pair of files: NAME.data with the runs, and NAME.index."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import xxhash

from llm_recover.archive import blocks
from llm_recover.archive.blocks import Index, Run
from llm_recover.contract.archive_summary import Summary
from llm_recover.errors import UnusableSnapshotError
from llm_recover.system.units import GIB

_WORKERS = min(len(os.sched_getaffinity(0)), 16)
# Runs that one stream may have in flight. This bounds the memory.
_WINDOW = 2 * _WORKERS
_MAX_INDEX_BYTES = GIB  # enough for 30 TB

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def _in_order(
    pool: ThreadPoolExecutor, work: Callable[[_In], _Out], items: Iterable[_In]
) -> Iterator[_Out]:
    """Like `pool.map`, but it takes only `_WINDOW` items ahead of the results."""
    window: deque[Future[_Out]] = deque()
    for item in items:
        window.append(pool.submit(work, item))
        if len(window) == _WINDOW:
            yield window.popleft().result()
    while window:
        yield window.popleft().result()


def write_private(path: Path, content: bytes) -> None:
    with create_private(path) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def create_private(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


class ArchiveWriter:
    """Several threads may each write a stream at the same time."""

    def __init__(self, path: Path, compress: bool, is_thorough: bool = False) -> None:
        self._path = path
        self._compress = compress
        self._is_thorough = is_thorough
        self._data = create_private(path.with_suffix(".data"))
        self._pool = ThreadPoolExecutor(_WORKERS)
        self._appending = threading.Lock()
        self._index: Index = {}
        self.size = 0

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Each chunk becomes one run, so it has at most `RUN_BYTES`."""
        runs: list[Run] = []
        self._index[name] = runs
        for run, stored in _in_order(self._pool, self._pack, chunks):
            with self._appending:
                runs.append(msgspec.structs.replace(run, offset=self._data.tell()))
                self._data.write(stored)
                self.size += run.size

    def finish(self) -> Summary:
        self._data.flush()
        os.fsync(self._data.fileno())
        index = msgspec.msgpack.encode(self._index)
        write_private(self._path.with_suffix(".index"), index)
        return Summary(xxhash.xxh3_128_hexdigest(index), self.size, self._data.tell())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._data.close()

    def _pack(self, chunk: bytes) -> tuple[Run, bytes]:
        return blocks.pack(chunk, self._compress, self._is_thorough)


class ArchiveReader:
    """Yields no byte before its checksum has passed. Several threads may read at once."""

    def __init__(self, path: Path, index_checksum: str) -> None:
        self._path = path.with_suffix(".data")
        try:
            with path.with_suffix(".index").open("rb") as file:
                index = file.read(min(os.fstat(file.fileno()).st_size, _MAX_INDEX_BYTES))
            if xxhash.xxh3_128_hexdigest(index) != index_checksum:
                raise UnusableSnapshotError("its index fails its checksum")
            self.index = blocks.parse_index(index, self._path.stat().st_size)
            self._data = os.open(self._path, os.O_RDONLY)
        except (OSError, UnusableSnapshotError) as error:
            raise self._damaged(error) from error
        self._pool = ThreadPoolExecutor(_WORKERS)

    def size_of(self, name: str) -> int:
        return sum(run.size for run in self.index[name])

    def read(self, name: str) -> Iterator[bytes]:
        for pieces in self.read_runs(name):
            yield from pieces

    def read_runs(self, name: str) -> Iterator[list[bytes]]:
        return _in_order(self._pool, self.unpack, self.index[name])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        os.close(self._data)

    def unpack(self, run: Run) -> list[bytes]:
        """In the calling thread."""
        try:
            return blocks.unpack(run, os.pread(self._data, run.stored_size, run.offset))
        except (OSError, UnusableSnapshotError) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> UnusableSnapshotError:
        return UnusableSnapshotError(f"{self._path.name} is damaged: {error}")
