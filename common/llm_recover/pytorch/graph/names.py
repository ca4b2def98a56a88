"""Classes, functions and modules, by names that lead to the same code in another process."""

import importlib
import sys
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any


def name_of(value: object) -> str | None:
    """`module` or `module:Class.method`. None if that does not lead back to the value."""
    cls = type(value)
    if issubclass(cls, ModuleType):
        name = vars(value).get("__name__")
    elif issubclass(cls, type | FunctionType | BuiltinFunctionType):
        name = f"{value.__module__}:{value.__qualname__}"  # type: ignore[attr-defined]
    else:
        return None
    try:
        return name if name and find(name) is value else None
    except LookupError:
        return None


def constant_name_of(value: object) -> str | None:
    """The name under which the value's class, or the module of that class, holds the value."""
    cls = type(value)
    for holder_name in filter(None, (cls.__module__, name_of(cls))):
        separator = "." if ":" in holder_name else ":"
        with suppress(LookupError):
            for name, held in list(vars(find(holder_name)).items()):
                if held is value:
                    return f"{holder_name}{separator}{name}"
    return None


def find(name: str) -> Any:
    """What the name stands for. It imports nothing, and raises `LookupError` if there is none."""
    module, _, inner = name.partition(":")
    found: Any = sys.modules[module]
    for step in filter(None, inner.split(".")):
        found = vars(found)[step]
        if isinstance(found, staticmethod | classmethod):
            found = found.__func__
    return found


def load(name: str) -> Any:
    """As `find`, but it imports the module first.

    Engines import a kernel's module when they process weights for it, which a reader skips.
    """
    importlib.import_module(name.partition(":")[0])
    return find(name)
