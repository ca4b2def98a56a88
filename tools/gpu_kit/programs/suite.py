"""`DIRECTORY PYTEST_ARGUMENT...`: the tests of `make test-gpu` that need no vLLM or SGLang."""

import json
import os
import sys
from collections import Counter

import pytest

from gpu_kit.programs import EXIT_SKIPPED


class Recorder:
    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}
        self.figures: list[object] = []
        self.why_skipped = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.figures += [value for name, value in report.user_properties if name == "figure"]
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome
        if report.skipped and isinstance(report.longrepr, tuple):
            self.why_skipped = report.longrepr[2]


def main(directory: str, *selection: str) -> int:
    os.chdir(directory)
    os.environ["REQUIRE_GPU"] = "1"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine may have any
    plugins = ["-p", "pytest_timeout", "-p", "pytest_asyncio.plugin", "-p", "no:cacheprovider"]
    recorder = Recorder()
    arguments = [*plugins, "-v", "--tb=short", "-m", "gpu and not engine", *selection]
    status = pytest.main(arguments, [recorder])
    counts = Counter(recorder.outcomes.values())
    print(json.dumps({"counts": counts, "figures": recorder.figures, "tests": recorder.outcomes}))
    if status != pytest.ExitCode.OK:
        sys.exit(f"{counts['failed']} of {counts.total()} tests failed; pytest ended with {status}")
    if not counts["passed"]:
        print(recorder.why_skipped, file=sys.stderr)
        return EXIT_SKIPPED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
