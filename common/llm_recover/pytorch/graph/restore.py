"""Makes a reader's model hold what the writer's outline says, and checks that it does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType, SimpleNamespace

import torch
from torch import nn

from llm_recover.errors import RecoverError
from llm_recover.pytorch.graph import names, outline, reach, values
from llm_recover.pytorch.graph.outline import Entry
from llm_recover.pytorch.graph.reach import ExistingObjects, ObjectPath

# Given a tensor's entry, and what the model has in its place.
ChooseTensor = Callable[[Entry, object], torch.Tensor]


class MismatchError(RecoverError):
    """This model cannot be made like the published one."""


def obstacle(entry: Entry) -> str:
    """Why the entry needs something that the reader has made itself. Empty if it does not."""
    name = reach.name_of(entry.path)
    if entry.what == "opaque":
        return f"loading makes {name} a {entry.data}, which cannot travel"
    if entry.what == "address":
        return f"loading puts an address in {name}, which cannot travel"
    return ""


class Restoration:
    """Begins with a model that has just been built, since entries refer to its objects."""

    def __init__(self, model: nn.Module, entries: list[Entry], device: torch.device) -> None:
        self._model = model
        self._device = device
        # Aliases come last, since one may name a place that a later entry makes.
        self._entries = [entry for entry in entries if entry.what != "alias"]
        self._entries += [entry for entry in entries if entry.what == "alias"]
        paths = [tuple(entry.data) for entry in entries if entry.what == "built"]
        paths += [entry.path for entry in entries if entry.what in ("object", "address")]
        self._as_built = {path: reach.get_or_none(model, path) for path in paths}
        self._watched: list[outline.Line] = []

    def watch_values(self, existing: ExistingObjects | None) -> None:
        """Call it before the engine's own code runs on the model.

        `apply` then fails if that code has changed a plain value that does not travel.
        """
        found = outline.lines(self._model, existing, None)
        self._watched = [line for line in found if line.entry.what == "value"]

    def apply(self, choose_tensor: ChooseTensor) -> None:
        placed = []
        for entry in self._entries:
            with _needing_place_of(entry):
                wanted = self._restore(entry, choose_tensor)
                placed.append((entry, wanted))
        for entry, wanted in placed:
            if not _is_as_wanted(entry, reach.get_or_none(self._model, entry.path), wanted):
                name = reach.name_of(entry.path)
                raise MismatchError(f"its {name} is tied to something that differs when published")
        self._require_watched_unchanged()

    def _restore(self, entry: Entry, choose_tensor: ChooseTensor) -> object:
        if entry.what == "nothing":
            reach.remove(self._model, entry.path)
            return None
        current = reach.get_or_none(self._model, entry.path)
        if entry.what == "tensor":
            wanted: object = choose_tensor(entry, current)
        else:
            wanted = self._wanted(entry, current)
        # None may stand for a missing place, and the same tensor may be held as another kind.
        if wanted is not current or wanted is None or isinstance(wanted, torch.Tensor):
            reach.put(self._model, entry.path, entry.kind, wanted)
        return wanted

    def _wanted(self, entry: Entry, current: object) -> object:
        """What belongs in the entry's place. A holder may be empty: later entries fill it."""
        match entry.what:
            case "value":
                return values.decode(entry.data, self._device)
            case "alias":
                return reach.get(self._model, tuple(entry.data))
            case "built":
                return self._built_object(tuple(entry.data))
            case "global":
                return names.load(entry.data)
            case "dict":
                return current if isinstance(current, dict) else {}
            case "list":
                items = current if isinstance(current, list) else []
                items[:] = _resized(current, entry.data)
                return items
            case "tuple":
                length, name = entry.data
                return tuple.__new__(names.load(name), _resized(current, length))
            case "method":
                return MethodType(names.load(entry.data), self._model)
            case "object":
                cls = names.load(entry.data)
                is_made_again = type(current) is cls and current is not self._as_built[entry.path]
                return current if is_made_again else _blank(cls)
            case "opaque" if outline.type_name(current) == entry.data:
                return current
            case "address" if current and current is not self._as_built[entry.path]:
                return current
        raise MismatchError(obstacle(entry))

    def _built_object(self, path: ObjectPath) -> object:
        if self._as_built[path] is None:
            raise MismatchError(f"it was built without {reach.name_of(path)}")
        return self._as_built[path]

    def _require_watched_unchanged(self) -> None:
        travelled = {
            (id(reach.get_or_none(self._model, entry.path[:-1])), entry.path[-1])
            for entry in self._entries
        }
        for entry, edge in self._watched:
            is_held = reach.get_or_none(self._model, entry.path[:-1]) is edge.holder
            if not is_held or (id(edge.holder), entry.path[-1]) in travelled:
                continue
            if values.encode(reach.get_or_none(self._model, entry.path)) != entry.data:
                name = reach.name_of(entry.path)
                raise MismatchError(f"rebuilding changed {name}, and loading did not")


@contextmanager
def _needing_place_of(entry: Entry) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        # Only the model's own places must exist. A global cache fills itself at its first use.
        if entry.path[:1] == reach.MODEL:
            name = reach.name_of(entry.path)
            raise MismatchError(f"it has no place for the published {name}") from error


def _is_as_wanted(entry: Entry, found: object, wanted: object) -> bool:
    """False if a later entry overwrote it: one place here stands for two in the writer's model."""
    if entry.what == "value":
        return bool(values.encode(found) == entry.data)
    if isinstance(wanted, tuple | MethodType):  # each change to these makes a new one
        return type(found) is type(wanted)
    return found is wanted


def _resized(current: object, length: int) -> list[object]:
    items = list(current) if isinstance(current, list | tuple) else []
    del items[length:]
    return items + [None] * (length - len(items))


def _blank(cls: type) -> object:
    """An instance whose fields later entries set. None of the class's own code runs."""
    if cls is functools.partial:
        return functools.partial(type)  # any callable will do, since an entry replaces it
    if cls is SimpleNamespace:
        return SimpleNamespace()
    blank: object = object.__new__(cls)
    if isinstance(blank, nn.Module):
        nn.Module.__init__(blank)
    return blank
