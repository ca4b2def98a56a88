"""What this process has got done. The supervisor reads it to tell a hang from hard work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from llm_recover.contract.operations import Progress

if TYPE_CHECKING:
    from torch import nn

_steps = 0
_tasks_begun = 0
_current_task: int | None = None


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
    global _tasks_begun, _current_task
    _tasks_begun += 1
    _current_task = _tasks_begun
    try:
        yield
    finally:
        _current_task = None


def so_far() -> Progress:
    return Progress(_steps, _current_task)
