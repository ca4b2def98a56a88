"""Parks a KV cache that an engine's own constructors build, whatever its layout.

The constructors run while torch's calls are watched. What they allocate gets addresses without
pages, and what they write there is repeated whenever those are initialised.

Which bytes serve the first N slots is learnt by building the same cache for N slots, and comparing
the shapes. Those bytes get pages of their own. Under the rest lies filler, since engines also run
dummy batches and whole-tensor operations.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from llm_recover.engine.kv.pages import KvPages
from llm_recover.errors import RecoverError
from llm_recover.memory import open_backend
from llm_recover.memory.backend import Access, Backend
from llm_recover.memory.kv import Filler, KvRegion, retry_while_reclaiming
from llm_recover.pytorch.device.storage import bytes_of, device_name, storage_at
from llm_recover.system.units import GIB, round_up

Shapes = Sequence[torch.Size]

_aten = torch.ops.aten
_FACTORIES = (
    _aten.empty.memory_format,
    _aten.zeros.default,
    _aten.ones.default,
    _aten.full.default,
)
_MOST_ON_A_SHELF = 256
_LARGEST_SHELF = 128 * GIB


@dataclass(eq=False)
class _Shelf:
    """Addresses for tensors of one size, side by side, so that one view can cover many layers."""

    address: int
    size: int
    used: int = 0


@dataclass
class _Buffer:
    region: KvRegion
    shelf: _Shelf
    tensor: torch.Tensor
    writes: list[Callable[[], object]] = field(default_factory=list)


def spans_of_slots(tensor: torch.Tensor, smaller: torch.Size) -> list[range]:
    """The bytes of a contiguous `tensor` that one of the `smaller` shape would have.

    The last slot counts too: engines send there what has the index -1.
    """
    if len(smaller) != tensor.dim():
        raise RecoverError(f"a KV tensor's layout depends on its size: {tensor.shape}, {smaller}")
    axis = next((n for n, length in enumerate(smaller) if length < tensor.shape[n]), None)
    if axis is None:
        return [range(tensor.nbytes)]
    # The slots lie along `axis`, and there is one row of them for each index of the axes before.
    slot_bytes = math.prod(tensor.shape[axis + 1 :]) * tensor.element_size()
    row_bytes = slot_bytes * tensor.shape[axis]
    spans = []
    for start in range(0, tensor.nbytes, row_bytes):
        end = start + row_bytes
        spans.append(range(start, start + smaller[axis] * slot_bytes))
        spans.append(range(end - slot_bytes, end))
    return spans


class CapturedKv:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[int, _Buffer] = {}  # by the index of each in `shapes`
        self._shelves: defaultdict[int, list[_Shelf]] = defaultdict(list)  # by the tensors' size
        self._is_allocating = False
        self._fillers: defaultdict[object, Filler] = defaultdict(lambda: Filler(self.backend))
        self._filler_bytes = 0
        self._gap_access = Access.READ_WRITE
        self.shapes: list[torch.Size] = []

    @cached_property
    def backend(self) -> Backend:
        """Opened at its first use, so that CUDA starts when and how the engine starts it."""
        return open_backend(device_name(self._device))

    @property
    def nbytes(self) -> int:
        return sum(buffer.region.size for buffer in self._buffers.values())

    @property
    def physical_bytes(self) -> int:
        """What the latest `map` or `back_warm_up_pages` took."""
        own_pages = sum(buffer.region.backed_bytes for buffer in self._buffers.values())
        return own_pages + self._filler_bytes

    @property
    def addresses(self) -> set[int]:
        """Where its tensors begin."""
        return {buffer.region.address for buffer in self._buffers.values()}

    @contextmanager
    def building(self) -> Iterator[None]:
        """Around the constructors. They find only filler under their tensors."""
        try:
            with _Watcher(self._dispatch):
                yield
        finally:
            self._close_fillers()

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Within `building`: tensors that are made here belong to the cache."""
        was_allocating = self._is_allocating
        self._is_allocating = True
        try:
            yield
        finally:
            self._is_allocating = was_allocating

    def spans(self, shapes: Shapes) -> dict[KvRegion, list[range]]:
        """The bytes that serve the slots of a cache with these shapes."""
        if len(shapes) != len(self.shapes):
            raise RecoverError(
                f"the KV cache has {len(self.shapes)} tensors, but {len(shapes)} at another size"
            )
        return {
            buffer.region: spans_of_slots(buffer.tensor, shapes[index])
            for index, buffer in self._buffers.items()
        }

    def stack(self, views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Joins neighbours among these byte views of its tensors, along a new first axis.

        It copies nothing, and joins the same ones in each engine.
        """
        buffers = {buffer.region.address: buffer for buffer in self._buffers.values()}

        def row_of(numbered: tuple[int, torch.Tensor]) -> object:
            number, view = numbered
            buffer = buffers[view.untyped_storage().data_ptr()]
            origin = view.data_ptr() - number * buffer.region.size
            return buffer.shelf, origin, view.shape, view.stride()

        stacks = []
        for _, row in groupby(enumerate(views), key=row_of):
            first, *others = [view for _, view in row]
            count = 1 + len(others)
            region = buffers[first.untyped_storage().data_ptr()].region
            whole = bytes_of(storage_at(region.address, count * region.size, first.device))
            strides = region.size, *first.stride()
            stacks.append(whole.as_strided((count, *first.shape), strides, first.storage_offset()))
        return stacks

    def back_warm_up_pages(self, shapes: Shapes) -> None:
        """For the slots of a cache with these shapes. What is written beyond them is lost."""
        spans = self.spans(shapes)

        def back() -> None:
            for region, wanted in spans.items():
                region.put(region.granules(wanted))

        self._put_pages(back, Access.READ_WRITE)
        self.initialise()

    def map(self, pages: KvPages, timeout: float = 0) -> None:
        """For serving, with `pages` over `spans`: a write beyond the slots faults. All or nothing.

        The tensors hold what the pages do. Call `initialise` next.
        """
        retry_while_reclaiming(partial(self._put_pages, pages.map, Access.READ), timeout)

    def initialise(self, kept: Collection[int] = ()) -> None:
        """Make each tensor as its constructor left it, except those at the addresses `kept`."""
        for buffer in self._buffers.values():
            if buffer.region.address in kept:
                continue
            buffer.region.zero()
            if buffer.writes:
                self._repeat_writes(buffer)
                buffer.region.set_gap_access(self._gap_access)

    def park(self) -> None:
        for buffer in self._buffers.values():
            buffer.region.drop()
        self._filler_bytes = 0

    def close(self) -> None:
        """Give the addresses back too. The tensors must not be used again."""
        while self._buffers:
            _, buffer = self._buffers.popitem()
            buffer.region.drop()
        while self._shelves:
            _, shelves = self._shelves.popitem()
            for shelf in shelves:
                self.backend.unreserve(shelf.address, shelf.size)

    def _put_pages(self, put: Callable[[], None], gap_access: Access) -> None:
        self.park()
        self._gap_access = gap_access
        try:
            put()
            for buffer in self._buffers.values():
                self._fill_gaps(buffer)
                buffer.region.set_gap_access(gap_access)
            self._filler_bytes = sum(filler.nbytes for filler in self._fillers.values())
        except BaseException:
            self.park()
            raise
        finally:
            self._close_fillers()

    def _fill_gaps(self, buffer: _Buffer) -> None:
        # Tensors that share filler see each other's bytes there. A table of indices would be sent
        # out of bounds by another tensor's floats, or by the -1 that another was filled with.
        kind = buffer.tensor.dtype, bool(buffer.writes)
        buffer.region.fill_gaps(self._fillers[kind])

    def _repeat_writes(self, buffer: _Buffer) -> None:
        buffer.region.set_gap_access(Access.READ_WRITE)
        with torch.inference_mode():
            for write in buffer.writes:
                write()
        self.backend.synchronize()  # before the access changes again

    def _close_fillers(self) -> None:
        while self._fillers:
            _, filler = self._fillers.popitem()
            filler.close()

    def _dispatch(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_allocating and operator in _FACTORIES and self._is_for_our_device(kwargs):
            return self._make(operator, args, kwargs)
        call = partial(operator, *args, **kwargs)
        if buffer := self._written_buffer(operator, args, kwargs):
            buffer.writes.append(call)
        return call()

    def _is_for_our_device(self, kwargs: dict[str, Any]) -> bool:
        device = torch.device(kwargs.get("device") or "cpu")
        return device.type == self._device.type and not kwargs.get("pin_memory")

    def _make(self, factory: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        like = factory(*args, **{**kwargs, "device": torch.device("meta")})
        self.shapes.append(like.shape)
        if not like.numel():
            return factory(*args, **kwargs)
        size = round_up(like.nbytes, self.backend.granularity)
        shelf = self._shelf_for(size)
        region = KvRegion(self.backend, size, shelf.address + shelf.used)
        shelf.used += size
        storage = storage_at(region.address, like.nbytes, self._device)
        tensor = torch.empty(0, dtype=like.dtype, device=self._device)
        tensor.set_(storage, 0, like.shape, like.stride())
        # The engine may reshape its tensor in place, so we keep an alias.
        buffer = _Buffer(region, shelf, tensor.detach())
        self._buffers[len(self.shapes) - 1] = buffer
        value = _initial_value(factory, args)
        if value:  # new pages hold zeros already
            buffer.writes.append(partial(buffer.tensor.fill_, value))
        self._fill_gaps(buffer)
        self._repeat_writes(buffer)
        return tensor

    def _shelf_for(self, size: int) -> _Shelf:
        shelves = self._shelves[size]
        if not shelves or shelves[-1].used == shelves[-1].size:
            room = size * min(max(_LARGEST_SHELF // size, 1), _MOST_ON_A_SHELF)
            shelves.append(_Shelf(self.backend.reserve(room), room))
        return shelves[-1]

    def _written_buffer(
        self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> _Buffer | None:
        if not operator._schema.is_mutable or torch.Tag.inplace_view in operator.tags:
            return None
        target = kwargs.get("out", args[0])
        if not isinstance(target, torch.Tensor):
            return None
        address = target.untyped_storage().data_ptr()
        for buffer in self._buffers.values():
            if buffer.region.address == address:
                return buffer
        return None


def _initial_value(factory: OpOverload, args: Sequence[Any]) -> Any:
    if factory == _aten.full.default:
        return args[-1]
    if factory == _aten.ones.default:
        return 1
    return 0


class _Watcher(TorchDispatchMode):
    def __init__(
        self, dispatch: Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self._dispatch(operator, args, kwargs or {})
