"""What a model holds at each path, and what of that must travel to a reader.

The writer outlines its model twice: as built, and as loaded. Tensors travel, and so does what
loading changed or made, such as the object that drives a kernel. All else stays the reader's own,
because its flags may differ from the writer's.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from torch import nn

from llm_recover.pytorch.graph import names, reach, values
from llm_recover.pytorch.graph.reach import Edge, ExistingObjects, MemberKind, ObjectPath

# What an entry stands for. Each comment says what the entry's `data` is then.
What = Literal[
    "tensor",  # its dtype and shape; once it is in the manifest, its index among the tensors
    "value",  # its bytes
    "list",  # its length
    "tuple",  # its length, and its class's name
    "dict",
    "alias",  # the path at which the loaded model holds it first
    "built",  # an object that was there before loading, by its path at that time
    "global",  # the name of a class, function, module or constant
    "object",  # its class's name; its fields are all that there is to it
    "method",  # its function's name
    "opaque",  # its type's name; only the reader's own code can make one
    "address",  # a value with an address in it, which likewise must be the reader's own
    "nothing",  # loading has removed what was here
]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Entry(Struct, array_like=True):
    """One place in a model, as the manifest records it."""

    path: ObjectPath
    kind: MemberKind
    what: What
    data: Any = None


class Line(NamedTuple):
    """A line of an outline: an entry, and the live objects that it describes."""

    entry: Entry
    edge: Edge


class Built:
    """A model before loading. It keeps none of the model's tensors alive."""

    def __init__(self, model: nn.Module, existing: ExistingObjects | None) -> None:
        self._objects: dict[int, tuple[Callable[[], object], ObjectPath]] = {}
        self._note(model, reach.MODEL, existing)
        for edge in reach.walk(model, existing):
            self._note(edge.value, edge.first_path, existing)
        self.entries = {entry.path: entry for entry, _ in lines(model, existing, self)}

    def path_of(self, value: object) -> ObjectPath | None:
        """Where the model held this very object when it was built."""
        if id(value) not in self._objects:
            return None
        reference, path = self._objects[id(value)]
        return path if reference() is value else None  # a dead object's id may be used again

    def _note(self, value: object, path: ObjectPath, existing: ExistingObjects | None) -> None:
        if existing and value in existing:
            self._objects.setdefault(id(value), (lambda: value, path))
        elif not reach.is_dense(value):
            with suppress(TypeError):  # such as a list, which is known by its place alone
                self._objects.setdefault(id(value), (weakref.ref(value), path))


def lines(
    model: nn.Module, existing: ExistingObjects | None, built: Built | None
) -> Iterator[Line]:
    """The model's whole outline."""
    whole: set[ObjectPath] = set()  # plain values and their contents, which need no line each
    for edge in reach.walk(model, existing):
        if edge.path[:-1] in whole:
            whole.add(edge.path)
            continue
        what, data = _describe(edge, existing, built)
        entry = Entry(edge.path, edge.kind, what, data)
        if entry.what == "value":
            whole.add(edge.path)
        yield Line(entry, edge)


def what_travels(
    model: nn.Module, existing: ExistingObjects | None, built: Built | None
) -> list[Line]:
    """Without `built`, only the tensors and the containers that lead to them."""
    found = list(lines(model, existing, built))
    if built is None:
        tensors = [line.entry.path for line in found if line.entry.what == "tensor"]
        leading = {path[:length] for path in tensors for length in range(len(path) + 1)}
        return [line for line in found if _serves_a_tensor(line, leading)]
    return _changed_by_loading(found, built)


def _changed_by_loading(found: list[Line], built: Built) -> list[Line]:
    """Every tensor, and every other place that differs from the model as it was built."""
    # For each holder that a reader's own build has: its path now, and its path as built.
    origins = {reach.MODEL: reach.MODEL}
    present: set[ObjectPath] = set()  # the paths as built at which there still is something
    changed = []
    for line in found:
        entry, edge = line
        holder_origin = origins.get(entry.path[:-1])
        origin = None
        before = None
        if holder_origin is not None:
            origin = (*holder_origin, entry.path[-1])
            before = built.entries.get(origin)
            present.add(origin)
        is_same = before is not None and _meaning(before) == _meaning(entry)
        if entry.what == "built" and edge.first_path == edge.path:
            origins[entry.path] = entry.data
        elif origin and before and _is_same_holder(before, entry):
            origins[entry.path] = origin
        if entry.what == "tensor" or not is_same:
            changed.append(line)
    return changed + _removed(built, origins, present)


def type_name(value: object) -> str:
    is_code = isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType)
    return str(getattr(value, "__qualname__", "") if is_code else type(value).__qualname__)


def _meaning(entry: Entry) -> tuple[MemberKind, What, object]:
    return entry.kind, entry.what, entry.data


def _is_same_holder(before: Entry, now: Entry) -> bool:
    if now.what in ("list", "tuple", "dict"):
        return before.what == now.what
    return now.what in ("object", "opaque") and _meaning(before) == _meaning(now)


def _removed(
    built: Built, origins: dict[ObjectPath, ObjectPath], present: set[ObjectPath]
) -> list[Line]:
    """A line for each place that loading has removed from a holder that it has kept."""
    holders = {origin: path for path, origin in origins.items()}
    removed = []
    for origin, entry in built.entries.items():
        holder = built.entries.get(origin[:-1])
        is_item = holder is not None and holder.what in ("list", "tuple")  # its length travels
        if origin not in present and origin[:-1] in holders and not is_item:
            path = (*holders[origin[:-1]], origin[-1])
            edge = Edge(path, entry.kind, None, None, path)
            removed.append(Line(Entry(path, entry.kind, "nothing"), edge))
    return removed


def _describe(
    edge: Edge, existing: ExistingObjects | None, built: Built | None
) -> tuple[What, object]:
    value = edge.value
    cls: type = type(value)
    existed_before = existing is not None and value in existing and edge.kind != "parameter"
    if (encoded := values.encode(value)) is not None:
        return "value", encoded
    if reach.is_dense(value) and not existed_before:
        return "tensor", (str(value.dtype), *value.shape)
    if name := names.name_of(value):
        return "global", name
    if built and (path := built.path_of(value)):
        return "built", path
    if existed_before:
        name = names.constant_name_of(value)
        return ("global", name) if name else ("opaque", type_name(value))
    if edge.first_path != edge.path:
        return "alias", edge.first_path
    if cls is dict:
        return "dict", None
    if cls is list:
        return "list", len(value)
    if isinstance(value, tuple) and _is_from_python(cls, tuple) and (name := names.name_of(cls)):
        return "tuple", (len(value), name)
    if cls is MethodType and (name := names.name_of(value.__func__)):
        return "method", name
    if _has_only_fields(value) and (name := names.name_of(cls)):
        return "object", name
    return "opaque", type_name(value)


def _has_only_fields(value: object) -> bool:
    """Whether a copy of its fields is as good as the object."""
    cls: type = type(value)
    if cls in (SimpleNamespace, functools.partial):
        return True
    if isinstance(value, nn.Module) and any(vars(value)[hooks] for hooks in _HOOKS):
        return False
    return _is_from_python(cls, object)


def _is_from_python(cls: type, root: type) -> bool:
    """All that it adds to `root` is written in Python, and none of that is a finaliser."""
    for base in set(cls.__mro__) - set(root.__mro__):
        members = vars(base)
        is_native = isinstance(members.get("__new__"), BuiltinFunctionType)
        if is_native or "__module__" not in members or "__del__" in members:
            return False
    return True


def _serves_a_tensor(line: Line, leading: set[ObjectPath]) -> bool:
    """`leading` has the paths of the tensors and of all their holders."""
    entry, edge = line
    if entry.what == "alias":
        return entry.data in leading
    if entry.what == "value":
        is_in_container = type(edge.holder) in reach.CONTAINERS and entry.path[:-1] in leading
        return is_in_container or reach.is_dense(edge.holder)
    return entry.path in leading and entry.what in ("tensor", "list", "tuple", "dict")
