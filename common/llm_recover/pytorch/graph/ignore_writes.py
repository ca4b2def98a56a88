"""Drops torch's in-place operations on memory that is read-only and already final."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from llm_recover.pytorch.graph.reach import is_dense

_ASSIGNMENTS = frozenset(("copy_", "fill_", "zero_", "__setitem__"))


class IgnoreWrites(TorchFunctionMode):
    def __init__(self, spans: list[range]) -> None:
        super().__init__()
        self._spans = sorted(spans, key=lambda span: span.start)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(function, "__name__", "") in _ASSIGNMENTS and args and is_dense(args[0]):
            address = args[0].data_ptr()
            index = bisect_right(self._spans, address, key=lambda span: span.start)
            if index > 0 and address in self._spans[index - 1]:
                return args[0]
        return function(*args, **(kwargs or {}))
