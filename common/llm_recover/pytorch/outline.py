"""What a model holds at each path, and how a reader makes its own model hold the same.

The writer outlines its model twice: as built, and as loaded. Tensors travel, and so does what
loading changed. All else stays the reader's own, because its flags may differ from the writer's.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import torch
from msgspec import Struct
from torch import nn

from llm_recover.errors import RecoverError
from llm_recover.pytorch import reach, values
from llm_recover.pytorch.reach import Edge, Kind, Older, Path

What = Literal["tensor", "value", "list", "tuple", "dict", "alias", "record", "object", "nothing"]


class MismatchError(RecoverError):
    """This model cannot be made like the published one."""


class Entry(Struct, array_like=True):
    path: Path
    kind: Kind
    what: What
    data: Any = None  # a tensor's index, a value's bytes, a length, a path or a type's name


class Line(NamedTuple):
    entry: Entry
    edge: Edge


Outline = Mapping[Path, Entry]


def lines(model: nn.Module, older: Older | None) -> Iterator[Line]:
    """A tensor's data is its dtype and shape here."""
    whole: set[Path] = set()  # described with all that they hold
    for edge in reach.walk(model, older):
        is_inside = edge.path[:-1] in whole
        entry = None if is_inside else Entry(edge.path, edge.kind, *_describe(edge, older))
        if entry is None or entry.what == "value":
            whole.add(edge.path)
        if entry is not None:
            yield Line(entry, edge)


def outline(model: nn.Module, older: Older | None) -> Outline:
    """Keeps no tensor alive. A reader's tensors are new objects, with none of these attributes."""
    found = lines(model, older)
    return {entry.path: entry for entry, edge in found if not reach.is_dense(edge.holder)}


def what_travels(model: nn.Module, older: Older | None, built: Outline | None) -> list[Line]:
    """Without `built`, only the tensors and the containers that lead to them."""
    found = list(lines(model, older))
    if built is None:
        tensors = [line.entry.path for line in found if line.entry.what == "tensor"]
        leading = {path[:length] for path in tensors for length in range(len(path) + 1)}
        return [line for line in found if _serves_a_tensor(line, leading)]
    loaded = {line.entry.path: line for line in found}
    kept = {
        path for path, (entry, _) in loaded.items() if entry.what in ("object", "record", "dict")
    }
    changed = [
        line
        for line in found
        if line.entry.what == "tensor" or line.entry != built.get(line.entry.path)
        if line.entry.what in ("tensor", "value") or not reach.is_dense(line.edge.holder)
    ]
    removed = [
        Line(Entry(path, entry.kind, "nothing"), Edge(path, entry.kind, None, None, path))
        for path, entry in built.items()
        if path not in loaded and (path[:-1] in kept or path[:-1] == reach.MODEL)
    ]
    return changed + removed


def restore(
    model: nn.Module,
    entries: list[Entry],
    device: torch.device,
    choose_tensor: Callable[[Entry, object], torch.Tensor],
) -> None:
    """`choose_tensor` is given a tensor's entry and what the model has in its place."""
    for entry in entries:
        try:
            _restore(model, entry, device, choose_tensor)
        except LookupError as error:
            # A cache among the globals fills itself when it is first used.
            if entry.path[:1] == reach.MODEL:
                name = reach.name_of(entry.path)
                raise MismatchError(f"it has no place for the published {name}") from error


def _restore(
    model: nn.Module,
    entry: Entry,
    device: torch.device,
    choose_tensor: Callable[[Entry, object], torch.Tensor],
) -> None:
    current: Any = None
    with suppress(LookupError):
        current = reach.get(model, entry.path)
    match entry.what:
        case "nothing":
            return reach.remove(model, entry.path)
        case "record" if current is None:  # its fields follow
            wanted: Any = object.__new__(reach.find_root(entry.data))
        case "object" | "record":
            if _type_name(current) != entry.data.rpartition(":")[2]:
                name = reach.name_of(entry.path)
                raise MismatchError(f"loading makes {name} a {entry.data}, which cannot travel")
            return None
        case "tensor":
            wanted = choose_tensor(entry, current)
        case "value":
            wanted = values.decode(entry.data, device)
        case "alias":
            wanted = reach.get(model, tuple(entry.data))
        case "dict":
            wanted = current if isinstance(current, dict) else {}
        case "list" | "tuple":
            items = list(current) if isinstance(current, list | tuple) else []
            items = (items + [None] * entry.data)[: entry.data]
            wanted = tuple(items) if entry.what == "tuple" else items
            if entry.what == "list" and isinstance(current, list):
                current[:], wanted = items, current
    if wanted is not current or wanted is None:
        reach.put(model, entry.path, entry.kind, wanted)
    return None


def _describe(edge: Edge, older: Older | None) -> tuple[What, object]:
    value = edge.value
    if (encoded := values.encode(value)) is not None:
        return "value", encoded
    if older and value in older and edge.kind != "parameter":
        return "object", _type_name(value)
    if reach.is_dense(value):
        return "tensor", (str(value.dtype), *value.shape)
    if edge.first_path != edge.path:
        return "alias", edge.first_path
    if type(value) is dict:
        return "dict", None
    if type(value) in (list, tuple):
        return "list" if type(value) is list else "tuple", len(value)
    cls: Any = type(value)
    if cls.__new__ is object.__new__ and _is_record(cls):
        return "record", f"{cls.__module__}:{cls.__qualname__}"
    return "object", _type_name(value)


def _is_record(cls: type) -> bool:
    """Its fields are all that there is to it."""
    return is_dataclass(cls) and not issubclass(cls, nn.Module)


def _serves_a_tensor(line: Line, leading: set[Path]) -> bool:
    entry, edge = line
    if entry.what == "alias":
        return entry.data in leading
    if entry.what == "value":
        is_in_container = type(edge.holder) in reach.CONTAINERS and entry.path[:-1] in leading
        return is_in_container or reach.is_dense(edge.holder)
    return entry.path in leading and entry.what not in ("object", "record")


def _type_name(value: object) -> str:
    is_code = isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType)
    return str(getattr(value, "__qualname__", "") if is_code else type(value).__qualname__)
