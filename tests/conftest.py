import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

from harness.servers import GmsServer, find_program
from tests.matrix import page, results
from tests.support import schedule


def pytest_addoption(parser):
    about = "record the outcomes of the models' matrix, and write docs/models.md from them"
    parser.addoption("--record-cells", action="store_true", help=about)


def pytest_configure(config):
    config.pluginmanager.register(schedule)
    config.pluginmanager.register(results.Collected(), "cells")
    is_worker = hasattr(config, "workerinput")
    if config.getoption("--record-cells") and not is_worker:
        config.pluginmanager.register(page.Recorder())


@pytest.fixture
def gms(tmp_path):
    with GmsServer(tmp_path / "gms") as server:
        yield server


@pytest.fixture
def scripted(tmp_path):
    """Starts replicas of the scriptable engine."""
    # Imported here, so that the GPU suite runs without the HTTP libraries.
    from harness.scripted import ScriptedReplica

    numbers = count()
    with ExitStack() as replicas:
        yield lambda *options, directory=None, **kwargs: replicas.enter_context(
            ScriptedReplica(directory or tmp_path / f"replica{next(numbers)}", *options, **kwargs)
        )


@pytest.fixture
def hub(tmp_path):
    from harness.hub import Hub

    with Hub(tmp_path / "hub-cache") as server:
        yield server


@pytest.fixture(scope="session")
def criu():
    """The program. A machine that cannot run it skips the test, except in CI."""
    from harness.snapshots import CRIU, why_no_snapshots

    if reason := why_no_snapshots():
        skip_except_in_ci(reason)
    return CRIU


@pytest.fixture(scope="session")
def program():
    return lambda name: find_program(name) or skip_except_in_ci(f"{name} is not on PATH")


@pytest.fixture(scope="session")
def namespaces():
    """For a test that makes network namespaces."""
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        skip_except_in_ci("a network namespace needs root")


def skip_except_in_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def background():
    """Runs a call in a thread and returns its future."""
    with ThreadPoolExecutor(16) as pool:
        yield pool.submit


def pytest_terminal_summary(terminalreporter):
    """Prints what tests measured with `record_property("figure", ...)`."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in report.user_properties:
            if name == "figure":
                terminalreporter.write_line(f"measured: {value}")
