"""Prints what is kept of a chain of three pages, before and after its middle one is reused."""

import mmap
from types import SimpleNamespace

import numpy as np

from llm_recover.engine.kv.table import KvTable, size_of
from sglang_recover.rank.kept_kv import chains, rows

ROWS = 8
FULL = SimpleNamespace(rows=range(ROWS))
LAYOUT = SimpleNamespace(full=FULL, pools=[FULL], windows=None, states=None)
NAMESPACES = SimpleNamespace(has=lambda numbers: numbers == 0, read=lambda number: None)


def seal(table, own, link, request, position):
    values = {"own": own, "link": link, "place": request << rows.POSITION_BITS | position}
    table.seal({name: np.array([value]) for name, value in values.items()})


def kept(table):
    plan = chains.plan(LAYOUT, table, NAMESPACES, table.sealed())
    return sorted(plan.pages[plan.is_kept()].tolist())


columns = rows.columns(tokens_in_key=1)
table = rows.Rows(KvTable(mmap.mmap(-1, size_of(ROWS, columns)), ROWS, columns))
for position, (own, link) in enumerate([(1, 1), (2, 1), (3, 2)]):
    seal(table, own, link, request=0, position=position)
before = kept(table)
seal(table, 1 << 32 | 2, link=1, request=1, position=1)  # the next generation of page 2
print([before, kept(table)])
