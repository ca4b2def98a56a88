"""Finds all that a model holds, by paths that lead to the same places in another process.

A path starts at a root: the model, or a Python module or class that defines one of its parts.
Each step is an attribute's name, a key or an index, as the holder's type decides.
"""

import functools
import gc
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from llm_recover.pytorch.graph import names

PathStep = str | int
ObjectPath = tuple[PathStep, ...]
# How an `nn.Module` holds a value. Any other holder has only attributes.
MemberKind = Literal["parameter", "buffer", "module", "attribute"]

MODEL: ObjectPath = ("",)
CONTAINERS = (list, tuple, dict)

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}  # what torch keeps in every module
_NEVER_ENTERED = (type, ModuleType, Enum, str, bytes, int, float, type(None))


class Edge(NamedTuple):
    """`holder` holds `value`, at `path`."""

    path: ObjectPath
    kind: MemberKind
    holder: object
    value: Any
    first_path: ObjectPath  # where the walk entered the value; not `path` if it is held twice


class ExistingObjects:
    """The objects that exist now. A later model may refer to them, but they are not its own."""

    def __init__(self) -> None:
        was_frozen = gc.get_freeze_count() > 0
        gc.unfreeze()  # or they would not be listed
        self._kept = gc.get_objects()  # so that no id is used again
        if was_frozen:
            gc.freeze()
        self._ids = np.sort(np.fromiter(map(id, self._kept), np.int64, len(self._kept)))

    def __contains__(self, value: object) -> bool:
        index = min(int(self._ids.searchsorted(id(value))), len(self._ids) - 1)
        return bool(self._ids[index] == id(value))


def name_of(path: ObjectPath) -> str:
    return ".".join(map(str, path)).removeprefix(".")


def is_dense(value: object) -> bool:
    """A tensor with a storage of its own. One that wraps others is entered like any object."""
    return (
        issubclass(type(value), torch.Tensor)  # `isinstance` would wake lazy proxies
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    )


def walk(model: nn.Module, existing: ExistingObjects | None = None) -> Iterator[Edge]:
    """Every edge once, a holder before what it holds. Modules are entered under their own names."""
    tree = [(_tree_path(name), module) for name, module in model.named_modules()]
    entered = {id(module): path for path, module in tree}
    pending = deque[tuple[ObjectPath, object]](tree)
    kept: list[object] = []  # so that no id in `entered` is used again
    while pending:
        path, holder = pending.popleft()
        kept.append(holder)
        for step, kind, value in _children(holder):
            if isinstance(holder, torch.Tensor) and callable(value):
                continue  # engines hang a weight's loader on it, which a reader does not need
            here = (*path, step)
            is_ours = not (isinstance(value, _NEVER_ENTERED) or (existing and value in existing))
            if is_ours and id(value) not in entered and not names.name_of(value):
                pending.append((here, value))
                # These are immutable: a reader makes one anew for each holder, so none is an alias.
                if not isinstance(value, tuple | MethodType):
                    entered[id(value)] = here
            yield Edge(here, kind, holder, value, entered.get(id(value), here))


def global_tensors(model: nn.Module, existing: ExistingObjects | None) -> Iterator[Edge]:
    """The new tensors in the variables and class attributes beside the model's code."""
    if existing is None:  # then nothing tells which are new
        return
    classes = {base for module in model.modules() for base in type(module).__mro__}
    roots = {f"{cls.__module__}:{cls.__qualname__}" for cls in classes}
    roots |= {cls.__module__ for cls in classes}
    ours = [root for root in sorted(roots) if root.partition(".")[0] not in ("torch", "builtins")]
    pending = deque[tuple[ObjectPath, object]]()
    for root in ours:
        with suppress(LookupError):  # a class that was defined in a function
            pending.append(((root,), names.find(root)))
    seen: set[int] = set()
    while pending:
        path, holder = pending.popleft()
        for step, kind, value in _children(holder):
            here = (*path, step)
            if is_dense(value) and value not in existing:
                yield Edge(here, kind, holder, value, here)
            elif type(value) in CONTAINERS and id(value) not in seen and step != "__builtins__":
                seen.add(id(value))
                pending.append((here, value))


def get(model: nn.Module, path: ObjectPath) -> Any:
    """Raises `LookupError` if there is no such place."""
    found = model if path[:1] == MODEL else names.find(str(path[0]))
    for step in path[1:]:
        found = _get(found, step)
    return found


def get_or_none(model: nn.Module, path: ObjectPath) -> Any:
    try:
        return get(model, path)
    except LookupError:
        return None


def put(model: nn.Module, path: ObjectPath, kind: MemberKind, value: object) -> None:
    """An immutable holder is replaced in its own holder. Raises `LookupError` as `get` does."""
    holder = get(model, path[:-1])
    step = path[-1]
    cls: type = type(holder)
    if isinstance(holder, nn.Module):
        for other, table in _tables(holder).items():
            if other != kind:
                table.pop(str(step), None)
        _tables(holder)[kind][str(step)] = value
    elif isinstance(holder, tuple):
        items = list(holder)
        items[int(step)] = value
        put(model, path[:-1], "attribute", tuple.__new__(type(holder), items))
    elif isinstance(holder, MethodType):
        put(model, path[:-1], "attribute", MethodType(holder.__func__, value))
    elif isinstance(holder, functools.partial) and step in _slots(functools.partial):
        parts = {"func": holder.func, "args": holder.args, "keywords": holder.keywords, step: value}
        holder.__setstate__((*parts.values(), vars(holder)))  # type: ignore[attr-defined]
    elif isinstance(holder, list | dict):
        holder[_key(holder, step)] = value
    elif isinstance(holder, FunctionType) and isinstance(step, int):
        (holder.__closure__ or ())[step].cell_contents = value
    elif isinstance(holder, type):
        setattr(holder, str(step), value)
    elif step in _slots(cls):
        object.__setattr__(holder, str(step), value)
    elif isinstance(getattr(holder, "__dict__", None), dict):
        vars(holder)[str(step)] = value
    else:
        raise LookupError(step)


def remove(model: nn.Module, path: ObjectPath) -> None:
    holder = get(model, path[:-1])
    step = path[-1]
    if isinstance(holder, nn.Module):
        for table in _tables(holder).values():
            table.pop(str(step), None)
    elif isinstance(holder, dict):
        holder.pop(_key(holder, step), None)
    elif isinstance(step, str):
        with suppress(AttributeError):
            object.__delattr__(holder, step)


def _tree_path(name: str) -> ObjectPath:
    return (*MODEL, *name.split(".")) if name else MODEL


def _tables(module: nn.Module) -> dict[MemberKind, dict[str, Any]]:
    return {
        "parameter": module._parameters,
        "buffer": module._buffers,
        "module": module._modules,
        "attribute": vars(module),
    }


def _children(holder: object) -> list[tuple[PathStep, MemberKind, Any]]:
    if isinstance(holder, nn.Module):
        return [
            (name, kind, value)
            for kind, table in _tables(holder).items()
            for name, value in table.items()
            if name not in _BOOKKEEPING
        ]
    return [(step, "attribute", value) for step, value in _contents(holder).items()]


def _contents(holder: object) -> dict[PathStep, Any]:
    """Runs none of the holder's own code, such as a property."""
    if isinstance(holder, dict):
        return {_step(key): value for key, value in dict.items(holder)}
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__}
    if isinstance(holder, FunctionType):
        cells = enumerate(holder.__closure__ or ())
        return {index: cell.cell_contents for index, cell in cells if cell != CellType()}
    contents: dict[PathStep, Any] = {}
    with suppress(AttributeError):
        contents |= object.__getattribute__(holder, "__dict__")
    if not isinstance(holder, type | ModuleType):
        cls: type = type(holder)
        for name in _slots(cls):
            with suppress(AttributeError):
                contents[name] = object.__getattribute__(holder, name)
    return contents


@functools.cache
def _slots(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    )


def _get(holder: object, step: PathStep) -> Any:
    if not isinstance(holder, nn.Module):
        return _contents(holder)[step]
    for table in _tables(holder).values():
        if step in table:
            return table[str(step)]
    raise KeyError(step)


def _step(key: object) -> PathStep:
    """The step for a dict's key. Any key but a string or an integer is known by its repr."""
    return key if type(key) is str or type(key) is int else f"<{key!r}>"


def _key(holder: list[Any] | dict[Any, Any], step: PathStep) -> Any:
    """The reverse of `_step`."""
    if isinstance(step, str) and step.startswith("<"):
        return {_step(key): key for key in holder}[step]
    return step
