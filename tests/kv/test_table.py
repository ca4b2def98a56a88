"""The table of KV blocks, as one owner leaves it and the next one finds it."""

import mmap
import sys
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from llm_recover.engine.kv.table import FREE, SEALED, KvTable, size_of

ROWS = 5000  # more than a page of states
COLUMNS = {"key": (np.uint8, 33), "checksum": np.int64}
POOLS = {"pages": ["a", "b"], "block size": 16}
OTHER_POOLS = POOLS | {"pages": ["a", "c"]}


class KilledError(Exception):
    pass


def new_memory():
    return mmap.mmap(-1, size_of(ROWS, COLUMNS))


def full_table(memory):
    table = KvTable(memory, ROWS, COLUMNS)
    table.start_anew(POOLS, lambda: None)
    table.columns["key"][:] = 7
    table.columns["checksum"][:] = -1
    table.state[:] = SEALED
    return table


def test_the_next_owner_finds_every_column_as_it_was_left():
    memory = new_memory()
    assert not KvTable(memory, ROWS, COLUMNS).is_about(POOLS)
    full_table(memory)
    table = KvTable(memory, ROWS, COLUMNS)
    assert table.is_about(POOLS)
    assert table.state.tolist() == [SEALED] * ROWS
    assert table.columns["key"].tolist() == [[7] * 33] * ROWS
    assert table.columns["checksum"].tolist() == [-1] * ROWS


@pytest.mark.parametrize(
    ("rows", "columns", "pools"),
    [
        (ROWS, COLUMNS, OTHER_POOLS),
        (ROWS, COLUMNS, POOLS | {"pages": ["b", "a"]}),
        (ROWS, COLUMNS, POOLS | {"block size": 32}),
        (ROWS - 1, COLUMNS, POOLS),
        (ROWS, COLUMNS | {"key": (np.uint8, 32)}, POOLS),
        (ROWS, COLUMNS | {"checksum": np.float64}, POOLS),
        (ROWS, dict(reversed(COLUMNS.items())), POOLS),
    ],
)
def test_it_says_nothing_of_other_pools_or_in_another_shape(rows, columns, pools):
    memory = new_memory()
    full_table(memory)
    assert not KvTable(memory, rows, columns).is_about(pools)


def test_starting_anew_frees_every_row():
    table = full_table(new_memory())
    table.start_anew(OTHER_POOLS, lambda: None)
    assert (table.is_about(POOLS), table.is_about(OTHER_POOLS)) == (False, True)
    assert set(table.state) == {FREE}
    assert not any(column.any() for column in table.columns.values())


def start_anew_until(line, table, pools):
    """Whether it zeroed the pools, and whether it ended, if it is killed before that line."""
    lines = count()
    zeroed = []

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KilledError
        return trace if frame.f_code is KvTable.start_anew.__code__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KilledError):
            table.start_anew(pools, lambda: zeroed.append(True))
            return bool(zeroed), True
        return bool(zeroed), False
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("pools", [POOLS, OTHER_POOLS])
def test_a_kill_at_any_line_of_a_new_start_leaves_the_old_table_or_none_or_the_new(pools):
    outcomes = []
    for line in range(20):
        table = full_table(new_memory())
        is_zeroed, has_ended = start_anew_until(line, table, pools)
        if table.is_about(POOLS) and not is_zeroed:
            assert set(table.state) == {SEALED}
            outcomes.append("old")
        elif table.is_about(POOLS) or table.is_about(pools):
            assert (set(table.state), is_zeroed, has_ended) == ({FREE}, True, True)
            outcomes.append("new")
        else:
            outcomes.append("none")
    assert list(dict.fromkeys(outcomes)) == ["old", "none", "new"]
