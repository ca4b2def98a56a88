import sys

import pytest

from harness.servers import run
from tests.matrix.page import PAGE


@pytest.mark.slow
def test_the_page_shows_what_the_tests_prove_and_has_no_empty_cell():
    result = run(sys.executable, "-m", "tests.matrix.page", "--check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| Not verified" not in PAGE.read_text()
