"""The small engine's KV cache across real failovers. The tests write to its pool from outside."""

import mmap
import os
import random
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from llm_recover.policy.parts import kv_cache
from llm_recover.servers.client import CompletionClient
from llm_recover.system.units import MIB
from small_engine.cache import BLOCK
from tests.simulated_gpu import SimulatedGpu
from tests.support.example_engine import SmallProtected

pytestmark = pytest.mark.engine

POOL_BYTES = 6 * MIB
POOL_SHAPE = 2, 2, -1, 256, 64  # layer, keys or values, slot, position, width
FLAGS = "--max-model-len=256", "--dtype=float32", f"--kv-cache-size={POOL_BYTES // MIB}MiB"
PROMPT = random.Random(0).choices(range(90), k=10 * BLOCK)
OWN_FAILURE = signal.SIGALRM  # it counts as SIGSEGV does, and leaves no core file


def map_pool(replica):
    """Through the supervisor's descriptor. A simulated GPU's file has a short trailer."""
    pools = {}
    for link in Path(f"/proc/{replica.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # a connection has closed
            if 0 <= link.stat().st_size - POOL_BYTES < mmap.PAGESIZE:
                pools[link.stat().st_ino] = link
    (link,) = pools.values()
    return np.memmap(link, np.float32, "r+", shape=POOL_BYTES // 4).reshape(POOL_SHAPE)


def ask(replica, on_piece=lambda _: None, tokens=40):
    request = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "logprobs": 0}
    answer = CompletionClient(replica.port, timeout=replica.timeout).stream(request, on_piece)
    assert answer.error is None
    return answer


def logprobs(answer):
    return [token.logprob for token in answer.tokens]


def assert_same(found, expected):
    assert found.text == expected.text
    assert logprobs(found) == pytest.approx(logprobs(expected), abs=1e-4)


def fail_over(replica, signum):
    replica.wait_for("parked")
    number = len(replica.status().recoveries) + 1
    os.kill(replica.wait_for("serving").pids[0], signum)
    return replica.wait_for_recovery(number)


def kill_at_first_piece(replica):
    return lambda answer: len(answer.pieces) == 1 and replica.kill_primary()


@pytest.fixture
def gpu(tmp_path):
    return SimulatedGpu(tmp_path / "gpu", computes=True)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), "cuda"])
def test_each_verdict_keeps_what_it_allows(tmp_path, gpu, device):
    variables = gpu.env if device == "cuda" else {}
    with SmallProtected(tmp_path, *FLAGS, f"--device={device}", **variables) as replica:
        replica.wait_for("serving")
        unbroken = ask(replica)
        pool = map_pool(replica)
        before = pool.tobytes()
        replica.wait_for("parked")
        assert pool.tobytes() == before  # the shadow has warmed up elsewhere

        pool[1, 0, :, 3 * BLOCK + 5, 7] = np.nan  # in every slot
        verified = fail_over(replica, OWN_FAILURE)
        assert verified.kept_tokens == 3 * BLOCK
        assert_same(ask(replica), unbroken)

        pool[:] = np.nan
        emptied = fail_over(replica, OWN_FAILURE)
        assert (emptied.kept_tokens, emptied.why_none_kept) == (0, kv_cache.REPEATED_FAILURE)
        assert_same(ask(replica), unbroken)

        pool[:, :, :, :BLOCK] *= 2  # nothing is checked after a kill from outside, so this shows
        assert fail_over(replica, signal.SIGKILL).kept_tokens >= len(PROMPT)
        assert logprobs(ask(replica))[0] != pytest.approx(logprobs(unbroken)[0], abs=1e-3)


def test_a_stream_goes_on_from_the_kept_cache_on_a_cpu(tmp_path):
    with SmallProtected(tmp_path, *FLAGS, "--device=cpu") as replica:
        replica.wait_for("parked")
        unbroken = ask(replica, tokens=90)
        assert_same(ask(replica, kill_at_first_piece(replica), tokens=90), unbroken)
        assert replica.wait_for_recovery().kept_tokens >= len(PROMPT) - BLOCK


def test_a_killed_engine_that_may_write_on_changes_no_token(tmp_path, gpu):
    """The driver does not take its context back, and the test writes as its kernels would."""
    with SmallProtected(tmp_path, *FLAGS, **gpu.env) as replica:
        replica.wait_for("parked")
        unbroken = ask(replica)
        pool = map_pool(replica)
        gpu.set_reclaim_delay(3600)

        def kill_and_write_on(answer):
            if len(answer.pieces) == 1:
                replica.kill_primary()
            if replica.status().recoveries:
                pool[:] = np.nan

        assert_same(ask(replica, kill_and_write_on), unbroken)
        recovery = replica.wait_for_recovery()
        assert (recovery.kept_tokens, recovery.why_none_kept) == (0, kv_cache.NOT_FENCED)
        pool[:] = np.nan
        assert_same(ask(replica), unbroken)
        assert np.isnan(pool).all()  # the new engine has not written there either


@pytest.mark.long
def test_without_keep_kv_the_next_engine_begins_empty(tmp_path):
    with SmallProtected(tmp_path, *FLAGS, "--device=cpu", LLM_RECOVER_KEEP_KV=0) as replica:
        replica.wait_for("parked")
        unbroken = ask(replica)
        assert_same(ask(replica, kill_at_first_piece(replica)), unbroken)
        recovery = replica.wait_for_recovery()
        assert (recovery.kept_tokens, recovery.why_none_kept) == (0, kv_cache.OFF)
