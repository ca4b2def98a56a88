"""Tells the tensors that loading computes from parameters apart from scratch space."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from llm_recover.pytorch.device.storage import bytes_of
from llm_recover.pytorch.graph.reach import is_dense

_UNINITIALISED = frozenset(
    ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
)
# Their other arguments give only a shape or a type.
_FROM_FIRST_ARGUMENT = frozenset(("to", "type_as", "expand_as", "view_as", "reshape_as"))


class Provenance(TorchFunctionMode):
    """Watches this thread. What it cannot see, such as a Triton kernel's output, counts as scratch.

    It also zeroes new tensors, so that two loads give the same bytes even in their padding.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._derived: weakref.WeakValueDictionary[int, torch.UntypedStorage]
        self._derived = weakref.WeakValueDictionary()
        self.taken_addresses: set[int] = set()

    def is_derived(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._derived

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        name = getattr(function, "__name__", "")
        if name == "data_ptr":
            self.taken_addresses.add(result)
        outputs = args[0] if name == "__setitem__" else result
        if isinstance(outputs, torch.Tensor | list | tuple):
            with torch._C.DisableTorchFunction():
                self._note(name, args, kwargs or {}, list(self._storages([outputs])))
        return result

    def _note(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: list[tuple[torch.Tensor, torch.UntypedStorage]],
    ) -> None:
        """Zero an operation's uninitialised outputs, or mark those that come from a parameter."""
        if name in _UNINITIALISED:
            for _, storage in outputs:
                bytes_of(storage).zero_()
        elif outputs and not name.endswith("_like") and not name.startswith("new_"):
            inputs = args[:1] if name in _FROM_FIRST_ARGUMENT else [*args, *kwargs.values()]
            sources = self._storages(inputs)
            if any(
                isinstance(tensor, nn.Parameter) or self.is_derived(storage)
                for tensor, storage in sources
            ):
                self._derived.update({id(storage): storage for _, storage in outputs})

    def _storages(
        self, values: Iterable[Any]
    ) -> Iterator[tuple[torch.Tensor, torch.UntypedStorage]]:
        for value in values:
            items = value if isinstance(value, list | tuple) else [value]
            for item in items:
                if is_dense(item) and item.device == self._device and item.layout == torch.strided:
                    yield item, item.untyped_storage()
