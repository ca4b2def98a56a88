"""The matrix in the manual, the recorded results and the tests' cells agree."""

import json
import sys
from types import SimpleNamespace

import pytest

from harness.servers import run
from tests.matrix import page, results

REMEDY = "run `python -m tests.matrix.page`"


def test_the_page_shows_the_recorded_results():
    assert page.PAGE.read_text() == page.text_for(results.read()), REMEDY


def test_every_cell_has_a_place_on_the_page_and_no_place_is_empty():
    cells = [cell.split() for cell in results.read()]
    places = {(engine, row) for engine in page.ENGINES for row in page.TITLES}
    assert {(engine, row) for engine, row, _ in cells} == places
    assert {check for _, _, check in cells} == page.CHECKS.keys()


@pytest.fixture
def targets(pytestconfig):
    """Of all cells. Collecting takes many seconds, so a run of the whole suite lends its own."""
    if pytestconfig.args_source is pytest.Config.ArgsSource.TESTPATHS:
        return pytestconfig.pluginmanager.get_plugin("cells").targets()
    code = "import json, tests.matrix.page as page; print(json.dumps(page.collect_targets()))"
    done = run(sys.executable, "-c", code, cwd=page.ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_results_have_the_cells_of_the_tests(targets):
    recorded = {cell: result["run by"] for cell, result in results.read().items()}
    assert recorded == targets, REMEDY


def test_only_a_test_that_ran_to_its_end_counts_as_passed():
    endings = {
        "vllm dense equal": ("passed", "passed", "passed"),
        "vllm moe equal": ("passed", "passed", "failed"),
        "vllm mla equal": ("passed", "skipped", "passed"),
    }
    outcomes = results.Outcomes()
    for cell, phases in endings.items():
        for when, outcome in zip(("setup", "call", "teardown"), phases, strict=True):
            report = SimpleNamespace(when=when, user_properties=[("cell", cell)])
            report.passed = outcome == "passed"
            report.failed = outcome == "failed"
            outcomes.pytest_runtest_logreport(report)
    earlier = {"vllm lora equal": {"outcome": results.PASSED, "run by": results.IN_CI}}
    targets = dict.fromkeys([*endings, *earlier], results.ONLY_LONG)
    targets["vllm dense equal"] = results.IN_CI
    merged = results.with_outcomes(results.with_cells(earlier, targets), outcomes.by_cell)
    assert [page.describe(merged, "vllm", row) for row in ("dense", "moe", "mla", "lora")] == [
        "Equal to stock (CI)",
        '**failed**: "equal to stock" (long)',
        '**not yet run**: "equal to stock" (long)',
        "Equal to stock (long)",
    ]
