"""Each layout fails over under streams, whichever of its processes ends."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.engines import Protected
from harness.layouts import LAYOUTS
from harness.snapshots import snapshots_where_possible
from llm_recover.gms.client import list_sets
from tests.engines import kept_kv
from tests.engines.layouts.under_streams import PROMPTS, ask_rank, cases, kill_under_streams

pytestmark = pytest.mark.engine

HANG_TIMEOUT = 15
SHORT = "vllm-expert-dp", "sglang-pipeline"


def start(layout, model, directory, **variables):
    flags = *layout.all_flags, *kept_kv.FLAGS[layout.kind.name]
    env = layout.environment(LLM_RECOVER_HANG_TIMEOUT=HANG_TIMEOUT, **variables)
    via = layout.kind.supervisor
    return Protected(layout.kind, directory, *flags, model=model, env=env, via=via)


def assert_every_process_is_watched(replica):
    primary = replica.wait_for("serving")
    family = psutil.Process(primary.pids[0]).children(recursive=True)
    unwatched = [" ".join(each.cmdline()) for each in family if each.pid not in primary.pids]
    # No request needs a zombie, Python's resource tracker, or SGLang's renderer of metrics.
    assert [command for command in unwatched if command and " -c " not in command] == []


@pytest.mark.parametrize("layout", cases(LAYOUTS, SHORT))
def test_the_death_of_a_rank(layout, stock_run, tmp_path):
    model, texts = stock_run(layout.kind, layout.has_experts)
    with start(layout, model, tmp_path) as replica:
        assert_every_process_is_watched(replica)
        if layout.copies > 1:  # on one device
            assert len(list_sets(replica.run_dir / "gms.sock")) == 1
        kill_under_streams(replica, layout, layout.kind.worker_title, texts)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("layout", cases(layout for layout in LAYOUTS if layout.others))
def test_the_death_of_each_other_process_and_a_hang_of_one_copy(layout, stock_run, tmp_path):
    model, texts = stock_run(layout.kind, layout.has_experts)
    snapshots = snapshots_where_possible(tmp_path / "snapshots")
    with start(layout, model, tmp_path, **snapshots) as replica:
        if snapshots:
            replica.wait_for_snapshot()
        for title in layout.others:
            kill_under_streams(replica, layout, title, texts)
        assert replica.wait_for("parked").started_from == ("snapshot" if snapshots else "gms")
        if layout.copies > 1:
            assert "of DP 1 and its workers made no" in hang_one_copy(replica, layout).reason


def hang_one_copy(replica, layout):
    """The other works all the while."""
    earlier = len(replica.status().recoveries)
    pids = replica.wait_for("serving").pids
    (scheduler,) = layout.kind.titled("_DP1", pids)
    family = [scheduler, *(child.pid for child in psutil.Process(scheduler).children())]
    os.kill(layout.kind.workers(family)[0], signal.SIGRTMIN)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(ask_rank, replica, layout, 1, PROMPTS[0], 4)
        replica.wait_until(
            lambda: ask_rank(replica, layout, 0, "Go on", 16) and stuck.done(), 4 * HANG_TIMEOUT
        )
    assert stuck.result().json()["usage"]["completion_tokens"] == 4
    return replica.wait_for_recovery(earlier + 1)
