"""A KV pool on the first rank's device. It holds the name of each engine that has had it."""

import ctypes
import itertools
import threading
import time

from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.engine.kv.pages import KvPages
from llm_recover.memory.kv import KvRegion

KV_BYTES = 2 << 20
TOKENS_PER_ENGINE = 100
_NAMES_BYTES = 1 << 16


class ScriptedCache:
    def __init__(self, engine):
        self._engine = engine

    def take_over(self, verdict, timeout=0):
        """It reports tokens only if it is scripted to, so that other tests need not mind them."""
        engine = self._engine
        self._backend = engine.ranks[0].region.backend
        self._region = KvRegion(self._backend, KV_BYTES)
        pages = KvPages(engine.line, {self._region: [range(KV_BYTES)]})
        pages.map(timeout)
        names = self._read().split()
        if verdict is KvVerdict.EMPTY or names[:1] != [pages.id.encode()]:
            pages.zero()
            names = [pages.id.encode()]
        earlier = names[1:]
        self._write(b" ".join([*names, engine.id.encode()]))
        print(f"{verdict.name}: the cache has served {len(earlier)} engines")
        if engine.scripted("guard-cache"):
            threading.Thread(target=self._keep_writing, daemon=True).start()
        tokens = TOKENS_PER_ENGINE * len(earlier) if engine.scripted("holds-tokens") else 0
        return Promotion({"back_kv": 0.0}, tokens)

    def _keep_writing(self):
        """As kernels do that are still running. It notices any other writer. On the host only."""
        cell = ctypes.c_uint64.from_address(self._region.address + _NAMES_BYTES)
        first = cell.value + 1
        for count in itertools.count(first):
            cell.value = count
            time.sleep(0.004)
            if cell.value != count:
                (self._engine.script / "overlap").touch()

    def _read(self):
        buffer = ctypes.create_string_buffer(_NAMES_BYTES)
        self._backend.copy(ctypes.addressof(buffer), self._region.address, _NAMES_BYTES)
        self._backend.synchronize()
        return buffer.value

    def _write(self, names):
        buffer = ctypes.create_string_buffer(names, _NAMES_BYTES)
        self._backend.copy(self._region.address, ctypes.addressof(buffer), _NAMES_BYTES)
        self._backend.synchronize()
