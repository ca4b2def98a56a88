"""Tells the user what a slow command is waiting for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def announced(console: Console, activity: str) -> Iterator[str]:
    """Shows the activity while it lasts, and then its duration. Yields its name for errors."""
    began = time.monotonic()
    name = activity[0].lower() + activity[1:]
    if console.is_terminal:
        columns = (SpinnerColumn(), TextColumn(activity), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True) as spinner:
            spinner.add_task(activity, total=None)
            yield name
    else:
        console.print(f"{activity}...")
        yield name
    console.print(f"{activity} took {time.monotonic() - began:.1f} s.")
