"""Plain Python values as bytes."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import msgspec
import numpy as np
import torch

from llm_recover.pytorch.graph import names

_COLLECTIONS: dict[str, Callable[..., Any]] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)
}
_DEEPEST = 16  # which also ends a list that holds itself


class _NotPlainError(Exception):
    pass


def encode(value: object) -> bytes | None:
    """None if the value is not plain."""
    try:
        return msgspec.msgpack.encode(_tag(value, _DEEPEST))
    except (_NotPlainError, OverflowError, UnicodeEncodeError):
        return None


def decode(encoded: bytes, device: torch.device) -> Any:
    """`device` stands for any GPU, because another process may number them differently."""

    def untag(tagged: Any) -> Any:
        match tagged:
            case ["dict", items]:
                return {untag(key): untag(value) for key, value in items}
            case ["enum", cls, value]:
                return names.load(cls)(untag(value))
            case ["dtype", name]:
                return getattr(torch, name)
            case ["device", name]:
                return device if name == "cuda" else torch.device(name)
            case ["numpy", dtype, item]:
                return np.dtype(dtype).type(item)
            case [collection, items]:
                return _COLLECTIONS[collection](list(map(untag, items)))
        return tagged

    return untag(msgspec.msgpack.decode(encoded))


def _tag(value: Any, depth: int) -> object:
    """A scalar as it is; anything else as a tuple that begins with the name of its kind."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str, bytes):
        return value
    if cls is torch.dtype:
        return "dtype", str(value).removeprefix("torch.")
    if cls is torch.device:
        return "device", value.type
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return "numpy", value.dtype.name, value.item()
    if depth == 0:
        raise _NotPlainError
    if isinstance(value, Enum):
        return "enum", f"{cls.__module__}:{cls.__qualname__}", _tag(value.value, depth - 1)
    if cls is dict:
        return "dict", [(_tag(k, depth - 1), _tag(v, depth - 1)) for k, v in value.items()]
    if cls in _COLLECTIONS.values():
        items = [_tag(item, depth - 1) for item in value]
        if cls in (set, frozenset):
            items.sort(key=repr)  # so that equal sets give equal bytes
        return cls.__name__, items
    raise _NotPlainError
