"""The KV cache of a real engine outlives it."""

import signal

import pytest

from tests.engines import kept_kv
from tests.engines.faults import signal_worker
from tests.engines.kept_kv import BLOCK, cached_tokens, new_salt, prompt_of

pytestmark = pytest.mark.engine

# Its third block ends in its output.
PROMPT = prompt_of(3 * BLOCK - 4, seed=1)
TOKENS, TOKENS_BEFORE_THE_FAULT = 24, 10


def recover_from(replica, fault):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    fault()
    return replica.wait_for_recovery(earlier + 1)


def stream_through(replica, fault):
    """Returns the recovery. The unbroken stream has another salt, and so shares no block."""
    unbroken = kept_kv.stream(replica, PROMPT, TOKENS, **new_salt())

    def broken():
        found = kept_kv.stream(
            replica, PROMPT, TOKENS, {TOKENS_BEFORE_THE_FAULT: fault}, **new_salt()
        )
        kept_kv.assert_same_stream(found, unbroken)

    return recover_from(replica, broken)


def test_a_killed_stream_and_an_idle_prompt_find_their_blocks_and_another_salt_none(replica):
    with kept_kv.an_idle_prompt_is_kept(replica):
        recovery = stream_through(replica, replica.kill_primary)
    assert recovery.kept_tokens >= 2 * len(PROMPT) + BLOCK
    assert {"back_kv", "adopt_kv"} <= recovery.phases.keys()
    assert cached_tokens(replica, PROMPT[: BLOCK + 8], **new_salt()) == 0


@pytest.mark.long
def test_an_exception_keeps_the_intact_blocks_unless_it_follows_an_adoption(kind, replica):
    def make_raise():
        signal_worker(kind, signal.SIGUSR1)(replica.wait_for("serving"))

    def raise_under_a_request():
        make_raise()
        replica.complete("Go on:", 2)

    cached_tokens(replica, PROMPT)
    assert recover_from(replica, replica.kill_primary).kept_tokens
    emptied = recover_from(replica, raise_under_a_request)
    assert (emptied.kept_tokens, "one after another" in emptied.why_none_kept) == (0, True)
    assert cached_tokens(replica, PROMPT) == 0

    with kept_kv.an_idle_prompt_is_kept(replica):
        recovery = stream_through(replica, make_raise)
    assert "raised RuntimeError" in recovery.reason
    assert recovery.kept_tokens >= len(PROMPT) + BLOCK
