"""Reads a table of failures, as spreadsheets and people save one."""

import csv
import io
import math
import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from llm_recover.errors import UsageError

MAX_BYTES = 1 << 30

_NEEDED = ("gpus", "recovery_seconds")
_OPTIONAL = ("time", "kind", "replica")
_TOTALS = ("total", "total:", "totals", "grand total", "sum")  # a row that begins so is left out
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SPACES = re.compile(r"[\s'\u2019]")  # between groups of digits
_PLAIN = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = {
    mark: re.compile(rf"[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # about one, or about a thousand
_DATE = re.compile(r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})[ ,T]*(.*)")
_CLOCK = re.compile(r"(?:(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))? *([ap]m)?)?", re.IGNORECASE)
_LONGEST_NUMBER = 100
_SPREADSHEET_DAYS = range(30_000, 80_000)
_SPREADSHEET_DAY_OF_1970 = 25_569
_EPOCH = datetime(1970, 1, 1)
_UNIX_SECONDS = range(10**8, 10**11)
_UNIX_MILLISECONDS = range(10**11, 10**14)


class Failure(NamedTuple):
    gpus: float
    recovery_seconds: float
    time: float | None  # Unix time
    kind: str
    replica: str


class _Row(NamedTuple):
    line: int
    gpus: str
    recovery_seconds: str
    time: str
    kind: str
    replica: str


def read(path: Path) -> list[Failure]:
    """Raises `UsageError`, which names the line of a bad row."""
    try:
        separator, rows = _table(_text_of(path))
        mark = _decimal_mark(rows, separator)
        is_day_first = _is_day_first(rows)
        has_times = any(row.time for row in rows)
        return [_failure(row, mark, is_day_first, has_times) for row in rows]
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path}: {error}") from None


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > MAX_BYTES:
        raise ValueError("it has more than 1 GiB")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a workbook; save its sheet as CSV")
    text = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise ValueError("it is no text; save it as CSV in UTF-8")
    return unicodedata.normalize("NFKC", str(text))


def _table(text: str) -> tuple[str, list[_Row]]:
    """Whatever stands above the header is left out."""
    lines = io.StringIO(text, newline="")
    for number, line in enumerate(iter(lines.readline, ""), 1):
        for separator in _SEPARATORS:
            names = [_column_name(cell) for cell in next(_reader([line], separator), [])]
            if set(_NEEDED) <= set(names):
                return separator, list(_rows(lines, separator, names, number))
    raise ValueError("no line is a header with the columns gpus and recovery_seconds")


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def _rows(lines: io.StringIO, separator: str, names: list[str], header: int) -> Iterator[_Row]:
    wanted = _NEEDED + _OPTIONAL
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise ValueError(f"line {header}: there are two columns {twice[0]}")
    width = len(names)
    while not names[width - 1]:
        width -= 1
    pick = operator.itemgetter(*(names.index(name) if name in names else -1 for name in wanted))
    reader = _reader(lines, separator)
    last_line = header
    for cells in reader:
        line = last_line + 1
        last_line = header + reader.line_num
        cells = [cell.strip() for cell in cells]
        first = next(filter(None, cells), None)
        if first is None or first.lower() in _TOTALS:
            continue
        if len(cells) > width and (any(cells[len(names) :]) or _is_split_number(cells[width])):
            raise ValueError(
                f"line {line}: it has more cells than the header; a number with a decimal comma "
                "needs quotes, or another separator"
            )
        cells += [""] * len(names)  # for a short row, and for a column that is not there
        yield _Row(line, *pick(cells))


def _is_split_number(cell: str) -> bool:
    """Under a column without a name, a remark is harmless."""
    return cell.isdecimal()


def _decimal_mark(rows: list[_Row], separator: str) -> str:
    """That of the whole file, by a number that can be read in only one way."""
    doubtful = None
    for row in rows:
        for cell in (row.recovery_seconds, row.gpus):
            marks = [character for character in cell if character in ".,"]
            if marks and _EITHER.fullmatch(cell):
                doubtful = doubtful or (row.line, cell)
            elif marks:
                is_grouping = marks.count(marks[-1]) > 1
                return ".,".replace(marks[-1], "") if is_grouping else marks[-1]
    if doubtful and ("," in doubtful[1] or separator == ";"):
        raise ValueError(
            f"line {doubtful[0]}: {doubtful[1]} may have decimals or be thousands, and no other "
            "number in the file tells; write it with more decimals, or fewer, or without the mark"
        )
    return "."


def _failure(row: _Row, mark: str, is_day_first: bool | None, has_times: bool) -> Failure:
    try:
        gpus = _number("gpus", row.gpus, mark)
        seconds = _number("recovery_seconds", row.recovery_seconds, mark)
        time = _time(row.time, is_day_first) if has_times else None
    except ValueError as error:
        raise ValueError(f"line {row.line}: {error}") from None
    return Failure(gpus, seconds, time, row.kind.lower().rstrip("."), row.replica)


def _number(column: str, cell: str, mark: str) -> float:
    if len(cell) < _LONGEST_NUMBER and cell.replace(mark, "", 1).isdecimal():  # as nearly all are
        return float(cell.replace(mark, "."))
    text = _SPACES.sub("", cell)
    if _GROUPED[mark].fullmatch(text):
        text = text.replace(".,".replace(mark, ""), "")
    text = text.replace(",", ".")  # files that were pasted together may have both marks
    if not _PLAIN.fullmatch(text) or not math.isfinite(number := float(text)):
        raise ValueError(f"{column} must be a number, 0 or more, and not {cell[:40]!r}")
    return number


def _is_day_first(rows: list[_Row]) -> bool | None:
    """For dates with slashes. None if no date tells."""
    for row in rows:
        date = _DATE.fullmatch(row.time) if "/" in row.time else None
        if date and len(date[1]) <= 2 and max(int(date[1]), int(date[3])) > 12:
            return int(date[1]) > 12
    return None


def _time(cell: str, is_day_first: bool | None) -> float:
    digits = cell.replace(",", ".")
    if len(cell) < _LONGEST_NUMBER and digits.replace(".", "", 1).isdecimal():
        number = float(digits)
        if int(number) in _SPREADSHEET_DAYS:
            return round((number - _SPREADSHEET_DAY_OF_1970) * timedelta(days=1).total_seconds())
        if int(number) in _UNIX_SECONDS:
            return number
        if int(number) in _UNIX_MILLISECONDS:
            return number / 1000
    try:
        moment = datetime.fromisoformat(cell.upper().removesuffix(" UTC"))
    except ValueError:
        moment = _local_form(cell, is_day_first)
    return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()


def _local_form(cell: str, is_day_first: bool | None) -> datetime:
    date = _DATE.fullmatch(cell)
    clock = _CLOCK.fullmatch(date[5]) if date else None
    if not (date and clock):
        raise ValueError(f"time must be like 2026-03-31 14:05:00, or Unix time, not {cell[:40]!r}")
    first, second, third = int(date[1]), int(date[3]), int(date[4])
    if len(date[1]) > 2:
        year, month, day = first, second, third
    elif date[2] != "/" or is_day_first or first == second:
        year, month, day = third, second, first
    elif is_day_first is None:
        raise ValueError(f"{cell} may have its day or its month first; write it like 2026-03-31")
    else:
        year, month, day = third, first, second
    hour = int(clock[1] or 0)
    if half := clock[4]:
        hour = hour % 12 + 12 * (half.lower() == "pm")
    seconds = float((clock[3] or "0").replace(",", "."))
    whole_minutes = datetime(year + 2000 * (year < 100), month, day, hour, int(clock[2] or 0))
    return whole_minutes + timedelta(seconds=seconds)
