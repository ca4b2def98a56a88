"""What the commands print."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llm_recover.errors import RecoverError, UsageError


@contextmanager
def exit_on_error(program: str) -> Iterator[None]:
    """Our own errors end the program with one line: status 2 for misuse, otherwise 1."""
    try:
        yield
    except RecoverError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from error


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    # Imported late, so that the long-running servers do not carry it.
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column.upper(), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # For grep and awk, a row stays on one line.
    width = None if sys.stdout.isatty() else sys.maxsize
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


def printable(value: object) -> str:
    """Text from elsewhere, with nothing in it that a terminal would act on."""
    return "".join(map(_escaped, str(value)))


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character).strip("'")
