"""Writes the matrix in `docs/models.md` from the tests' `cell` marks.

Run `python -m tests.matrix.page`. With `--check` it changes nothing, and fails if it would.
"""

import re
import sys

import pytest

from harness.engines import ENGINES
from harness.servers import ROOT
from tests.matrix.cells import RESULTS, TITLES

PAGE = ROOT / "docs" / "models.md"
_TABLE = re.compile(r"^\| Model or feature .*\n(\|.*\n)*", re.MULTILINE)


class Marks:
    def __init__(self):
        self.proven = set()

    def pytest_itemcollected(self, item):
        for mark in item.iter_markers("cell"):
            (engine,) = ENGINES.keys() & item.callspec.id.split("-")
            self.proven.add((engine, *mark.args))

    def describe(self, engine, row):
        found = [text for name, text in RESULTS.items() if (engine, row, name) in self.proven]
        return "; ".join([*found[:1], *map(str.lower, found[1:])]) or "Not verified"


def table():
    marks, directories = Marks(), [str(ROOT / "tests" / name) for name in ("engines", "matrix")]
    assert pytest.main(["--collect-only", "-qq", *directories], plugins=[marks]) == 0
    rows = [[title, *(marks.describe(e, row) for e in ENGINES)] for row, title in TITLES.items()]
    lines = ["| Model or feature | vLLM | SGLang |", "|---|---|---|"]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), ""])


if __name__ == "__main__":
    wanted, count = _TABLE.subn(table(), PAGE.read_text())
    assert count == 1, f"{PAGE} has no matrix"
    if "--check" not in sys.argv:
        PAGE.write_text(wanted)
    elif wanted != PAGE.read_text():
        sys.exit("docs/models.md is out of date: run `python -m tests.matrix.page`")
