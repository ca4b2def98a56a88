"""What a radix key has besides its tokens, in a small table of its own. Rows name it by number.

The table is a ring. Pages whose namespace it has lost, or could not hold, are computed again.
"""

from __future__ import annotations

import json
from array import array
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity

from llm_recover.engine.kv.table import OPEN, SEALED, KvTable
from sglang_recover.rank.kept_kv.rows import Integers

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

ROWS = 1 << 14
_LONGEST = 2048
COLUMNS: dict[str, DTypeLike] = {"number": np.int64, "text": f"S{_LONGEST}"}


class Namespace(NamedTuple):
    extra_key: str | None  # with the LoRA adapter
    cache_salt: str | None  # for most models, with the media too
    media: tuple[tuple[int, bytes], ...]

    @classmethod
    def of(cls, request: Req) -> Namespace:
        return cls(request.extra_key, request.cache_salt, request.media_prefix_identity.boundaries)

    def key(self, tokens: array[int], is_bigram: bool) -> RadixKey:
        return RadixKey(
            tokens,
            self.extra_key,
            is_bigram,
            cache_salt=self.cache_salt,
            media_identity=MediaPrefixIdentity(self.media),
        )


class Namespaces:
    def __init__(self, table: KvTable) -> None:
        self.table = table
        self._numbers: Integers = table.columns["number"]
        self._texts = table.columns["text"]
        self._recent: dict[Namespace, int | None] = {}

    def number_of(self, namespace: Namespace) -> int | None:
        """None if it is too long."""
        if namespace not in self._recent:
            if len(self._recent) >= ROWS // 2:  # so that those in use are written anew in time
                self._recent.clear()
            self._recent[namespace] = self._add(namespace)
        return self._recent[namespace]

    def has(self, numbers: Integers) -> NDArray[np.bool_]:
        present = np.where(self.table.state == SEALED, self._numbers, -1)
        found: NDArray[np.bool_] = present[numbers % ROWS] == numbers
        return found

    def read(self, number: int) -> Namespace:
        extra_key, cache_salt, media = json.loads(self._texts[number % ROWS])
        boundaries = tuple((start, bytes.fromhex(digest)) for start, digest in media)
        return Namespace(extra_key, cache_salt, boundaries)

    def _add(self, namespace: Namespace) -> int | None:
        text = json.dumps(namespace, default=bytes.hex).encode()
        if len(text) > _LONGEST:
            return None
        number = int(self._numbers.max()) + 1
        row = number % ROWS
        self.table.state[row] = OPEN
        self._numbers[row] = number
        self._texts[row] = text
        self.table.state[row] = SEALED
        return number
