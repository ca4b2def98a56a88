"""Which variables the parent's imports depend on, and which they have set."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

# The interpreter, the loader and compiled libraries read these as they load, unseen by Python.
_READ_NATIVELY = (
    "PYTHON",
    "LD_",
    "MALLOC_",
    "GLIBC_",
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "OPENBLAS_",
)
# Engines set it for their workers, and torch can be told afterwards.
_THREADS = "OMP_NUM_THREADS"


class Variables:
    def __init__(self, read_late: Collection[str]) -> None:
        """Of `read_late`, imports only ask whether they are set, so their values may differ."""
        self._read_late = {*read_late, _THREADS}
        self._before = dict(os.environ)
        self._after = dict(os.environ)
        self._read: set[str] = set()

    @contextmanager
    def watched(self) -> Iterator[None]:
        read = self._read
        plain = type(os.environ)

        class Watched(plain):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: str) -> str:
                read.add(name)
                return str(super().__getitem__(name))

        os.environ.__class__ = Watched
        try:
            yield
        finally:
            os.environ.__class__ = plain
        self._after = dict(os.environ)

    def conflicts(self, wanted: Mapping[str, str]) -> list[str]:
        """Those with which the imports might have gone otherwise."""
        names = {*wanted, *self._before} - self._read_late
        return sorted(
            name
            for name in names
            if name in self._read or name.startswith(_READ_NATIVELY)
            if wanted.get(name) not in (self._before.get(name), self._after.get(name))
        )

    def become(self, wanted: Mapping[str, str]) -> None:
        """As if this process had started with `wanted`, and had done its imports."""
        environment = dict(wanted)
        for name in {*self._before, *self._after}:
            if wanted.get(name) == self._before.get(name):
                environment.pop(name, None)
                if name in self._after:
                    environment[name] = self._after[name]
        threads = environment.get(_THREADS, "")
        torch = sys.modules.get("torch")
        if torch and threads.isdecimal() and threads != self._after.get(_THREADS):
            torch.set_num_threads(int(threads))
        os.environ.clear()
        os.environ.update(environment)
