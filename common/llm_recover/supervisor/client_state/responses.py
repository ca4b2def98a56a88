"""The responses that engines have stored for clients. They are never read here, nor on a disk."""

from collections import OrderedDict

from llm_recover.system.units import GIB

MAX_BYTES = GIB


class StoredResponses:
    """Beyond `max_bytes`, those go that were saved longest ago."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._records: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def save(self, response_id: str, record: bytes) -> None:
        self._remove(response_id)
        self._records[response_id] = record
        self._bytes += _size(response_id, record)
        while self._bytes > self._max_bytes:
            self._remove(next(iter(self._records)))

    def find(self, response_id: str) -> bytes | None:
        return self._records.get(response_id)

    def _remove(self, response_id: str) -> None:
        if (record := self._records.pop(response_id, None)) is not None:
            self._bytes -= _size(response_id, record)


def _size(response_id: str, record: bytes) -> int:
    return len(response_id) + len(record)  # a client may choose the id
