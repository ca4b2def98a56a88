"""Applies the patches that `coupling` lists. A missing target raises."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from llm_recover.coupling import Patch


def apply(patches: Iterable[Patch]) -> None:
    for patch in patches:
        owner_name, _, name = patch.target.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        wrap(owner, name, pkgutil.resolve_name(f"vllm_recover.{patch.replacement}"))


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Replace `owner.name` with `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> object:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
