"""SGLang with a real LMCache server."""

import pytest

from harness.engines import SGLANG, Protected, cpu_environment
from harness.neighbours import LmcacheServer, with_neighbours
from tests.engines import kept_kv
from tests.engines.answers import assert_same_answers
from tests.engines.kept_kv import BLOCK

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPT = kept_kv.prompt_of(4 * BLOCK + 8)
TOKENS = 120


def test_a_stream_goes_on_and_the_next_engine_finds_the_prompt_in_the_store(model, tmp_path):
    with LmcacheServer(tmp_path / "lmcache", chunk=BLOCK) as server:
        server.wait_until_up()
        config = tmp_path / "client.yaml"
        config.write_text(f"mp_host: 127.0.0.1\nmp_port: {server.port}\n")
        flags = *SGLANG.cpu_flags, *kept_kv.FLAGS["sglang"]
        flags += "--enable-lmcache", "--lmcache-config-file", config
        options = {"model": model, "env": with_neighbours(cpu_environment(**SGLANG.forking))}
        with Protected(SGLANG, tmp_path, *flags, via=SGLANG.supervisor, **options) as replica:
            replica.wait_for("parked")
            clients = [line for line in replica.log.splitlines() if "transfer context" in line]
            assert {line[:4] for line in clients} == {"[e1]"}
            assert "pinned-" not in server.log
            idle = kept_kv.prompt_of(2 * BLOCK + 8, seed=1)
            assert kept_kv.cached_tokens(replica, idle) == 0
            unbroken = kept_kv.stream(replica, PROMPT, TOKENS)

            resumed = kept_kv.stream(replica, PROMPT, TOKENS, {8: replica.kill_primary})
            assert_same_answers([resumed[:2]], [unbroken[:2]])
            recovery = replica.wait_for_recovery()
            assert (recovery.path, recovery.kept_tokens) == ("shadow", 0)
            assert kept_kv.cached_tokens(replica, idle) >= 2 * BLOCK
