"""Each cell's latest outcome, as `results.json` keeps it. A cell is named "ENGINE ROW CHECK"."""

import json
import re
from pathlib import Path

FILE = Path(__file__).with_name("results.json")
PASSED = "passed"
FAILED = "failed"
NOT_RUN = "not yet run"
IN_CI = "make test"
ONLY_LONG = "make test-long"


def read():
    return json.loads(FILE.read_text())


def write(results):
    lines = [f"  {json.dumps(cell)}: {json.dumps(results[cell])}" for cell in sorted(results)]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def cells_of(item):
    """Those that a test fills. Its parameters name the engine."""
    cells = []
    for mark in item.iter_markers("cell"):
        (engine,) = re.findall(r"\b(?:vllm|sglang)\b", item.callspec.id)
        cells.append(" ".join([engine, *mark.args]))
    return cells


class Collected:
    """A pytest plugin that sees every test, even one that is deselected afterwards."""

    def __init__(self):
        self._items = []

    def pytest_itemcollected(self, item):
        self._items.append(item)
        for cell in cells_of(item):
            item.user_properties.append(("cell", cell))  # these reach xdist's controller

    def targets(self):
        """By cell, the target that runs its test."""
        targets = {}
        for item in self._items:
            for cell in cells_of(item):
                assert cell not in targets, f"two tests fill the cell {cell}"
                targets[cell] = ONLY_LONG if item.get_closest_marker("long") else IN_CI
        return targets


class Outcomes:
    """A pytest plugin that notes how each cell's test has ended. A skip is no outcome."""

    def __init__(self):
        self.by_cell = {}

    def pytest_runtest_logreport(self, report):
        for name, cell in report.user_properties:
            if name != "cell":
                continue
            if report.failed:
                self.by_cell[cell] = FAILED
            elif report.passed and report.when == "call":
                self.by_cell[cell] = PASSED


def with_cells(results, targets):
    """Exactly the cells of `targets`, each with the outcome that it had."""
    renewed = {}
    for cell, target in targets.items():
        outcome = results[cell]["outcome"] if cell in results else NOT_RUN
        renewed[cell] = {"outcome": outcome, "run by": target}
    return renewed


def with_outcomes(results, outcomes):
    unknown = sorted(outcomes.keys() - results.keys())
    assert not unknown, f"first add {unknown} with `python -m tests.matrix.page`"
    merged = dict(results)
    for cell, outcome in outcomes.items():
        merged[cell] = results[cell] | {"outcome": outcome}
    return merged
