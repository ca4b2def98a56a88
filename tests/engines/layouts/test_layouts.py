"""Each layout fails over under streams, whichever of its processes ends."""

import functools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.engines import Protected, Stock
from harness.layouts import LAYOUTS, Layout
from harness.snapshots import snapshots_where_possible
from llm_recover.gms.client import list_sets
from tests.engines import kept_kv
from tests.engines.kept_kv import BLOCK, new_salt, prompt_of

pytestmark = pytest.mark.engine

PROMPTS = [prompt_of(2 * BLOCK + 8, seed) for seed in range(4)]
TOKENS, TOKENS_BEFORE_THE_FAULT = 160, 8
HANG_TIMEOUT = 15
SHORT = "vllm-expert-dp", "sglang-pipeline"


def cases(layouts, short=()):
    return [
        pytest.param(layout, id=str(layout), marks=() if str(layout) in short else pytest.mark.long)
        for layout in layouts
    ]


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    """A model, and what one rank of the stock engine says after each prompt."""

    @functools.cache
    def run(kind, has_experts):
        single = Layout(kind, "single", "", has_experts)
        directory = tmp_path_factory.mktemp("stock")
        model = single.write_model(directory / "model")
        options = {"model": model, "env": single.environment()}
        with Stock(kind, directory, *single.all_flags, **options) as stock:
            return model, streamed_texts(stock.wait_until_up(), {})

    return run


def start(layout, model, directory, **variables):
    flags = *layout.all_flags, *kept_kv.FLAGS[layout.kind.name]
    env = layout.environment(LLM_RECOVER_HANG_TIMEOUT=HANG_TIMEOUT, **variables)
    via = layout.kind.supervisor
    return Protected(layout.kind, directory, *flags, model=model, env=env, via=via)


def streamed_texts(server, extra, fault=None):
    """The fault strikes once every stream has begun."""
    all_begun = threading.Barrier(len(PROMPTS), fault, timeout=server.timeout)

    def follow(prompt):
        body = server.request(prompt, TOKENS, stream=True, **extra)
        pieces = []
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                    if len(pieces) == TOKENS_BEFORE_THE_FAULT:
                        all_begun.wait()
        return "".join(pieces)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(follow, PROMPTS))


def ask_rank(replica, layout, rank, prompt, tokens, **extra):
    headers, fields = layout.on_rank(rank)
    body = replica.request(prompt, tokens, **fields, **extra)
    return replica.http.post("/v1/completions", json=body, headers=headers).raise_for_status()


def ranks_that_hold(replica, layout, prompt, salt):
    def cached_tokens(rank):
        usage = ask_rank(replica, layout, rank, prompt, 1, **salt).json()["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    return [rank for rank in range(layout.caches) if cached_tokens(rank) >= 2 * BLOCK]


def kill_under_streams(replica, layout, title, texts):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    victim = layout.kind.titled(title, replica.wait_for("serving").pids)[-1]
    salt = new_salt()
    replica.complete("It shifts the turns of the ranks, which the shadow's do not follow", 1)
    assert streamed_texts(replica, salt, lambda: os.kill(victim, signal.SIGKILL)) == texts
    recovery = replica.wait_for_recovery(earlier + 1)
    assert (recovery.path, recovery.why_none_kept) == ("shadow", None)
    assert recovery.kept_tokens >= len(PROMPTS) * 2 * BLOCK
    # A stream that had gone on at another rank would have left its prompt in two caches.
    assert [len(ranks_that_hold(replica, layout, each, salt)) for each in PROMPTS] == [1] * 4
    return recovery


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
