"""What this process has got done. The supervisor reads it to tell a hang from hard work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from llm_recover.contract.control import Values

if TYPE_CHECKING:
    from torch import nn

_steps = 0
_tasks = 0  # counts beginnings and ends, so it is odd during a task


def count_step(*_: object) -> None:
    global _steps
    _steps += 1


def count_layers(model: "nn.Module") -> None:
    """Make a long step visible as progress. Not for a model that is compiled, with its hooks."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2].isdecimal():
            module.register_forward_hook(count_step)


@contextmanager
def quick_task() -> Iterator[None]:
    """For work on a request's path that no ping passes through."""
    global _tasks
    _tasks += 1
    try:
        yield
    finally:
        _tasks += 1


def pulse() -> Values:
    return {"steps": _steps, "task": _tasks if _tasks % 2 else None}
