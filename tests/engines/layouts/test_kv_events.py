"""A router's view of the KV cache, from a real subscriber, is true after a failover."""

import json
import secrets
import signal
from contextlib import closing

import msgspec
import pytest
import zmq

from harness.checkpoints import write_llama
from harness.engines import SGLANG, Protected, cpu_environment
from harness.servers import free_port
from tests.engines import kept_kv
from tests.engines.faults import signal_worker
from tests.engines.kept_kv import BLOCK, cached_tokens, prompt_of

pytestmark = pytest.mark.engine

TOPIC = "kv@pod"
KEPT, LATER, UNSEEN = (prompt_of(2 * BLOCK + 8, seed) for seed in range(3))


class Subscriber:
    """Keeps each block's tokens by its hash, as a cache-aware router does."""

    def __init__(self):
        # Of TCP addresses vLLM binds only those for every interface, and connects to others.
        self.endpoint = f"ipc://@kv-events-{secrets.token_hex(8)}"
        self.replay_endpoint = f"tcp://127.0.0.1:{free_port()}"
        self.messages = []
        self.blocks = {}
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe(TOPIC)
        self._socket.connect(self.endpoint)

    def close(self):
        self._context.destroy(linger=0)

    def count_messages(self):
        while self._socket.poll(0):
            self._take(self._socket.recv_multipart())
        return len(self.messages)

    def cached_tokens(self, prompt):
        self.count_messages()
        children = {(parent, tokens): own for own, (parent, tokens) in self.blocks.items()}
        parent, count = None, 0
        while parent := children.get((parent, tuple(prompt[count : count + BLOCK]))):
            count += BLOCK
        return count

    def replay(self, first):
        with self._context.socket(zmq.DEALER) as asking:
            asking.rcvtimeo = 20_000
            asking.connect(self.replay_endpoint)
            asking.send_multipart([b"", first.to_bytes(8)])
            return list(iter(lambda: asking.recv_multipart()[1:], [b"", b"\xff" * 8, b""]))

    def _take(self, frames):
        self.messages.append(frames)
        _, events, rank = msgspec.msgpack.decode(frames[2])
        assert rank == 0
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.blocks.clear()
            parent = event.get("parent_block_hash")
            for index, own in enumerate(event.get("block_hashes", [])):
                self.blocks.pop(own, None)
                if event["type"] == "BlockStored":
                    tokens = event["token_ids"][index * BLOCK : (index + 1) * BLOCK]
                    self.blocks[own] = parent, tuple(tokens)
                    parent = own


@pytest.mark.long_on("vllm")
def test_the_view_follows_what_is_kept_and_what_is_emptied(kind, tmp_path):
    write_llama(tmp_path / "model")
    with closing(Subscriber()) as router:
        config = {"publisher": "zmq", "topic": TOPIC, "endpoint": router.endpoint}
        config["replay_endpoint"] = router.replay_endpoint
        flags = *kind.cpu_flags, *kind.fault_flags, *kept_kv.FLAGS[kind.name]
        if kind is SGLANG:
            flags += "--page-size", str(BLOCK)
        else:
            config["enable_kv_cache_events"] = True
        flags += "--kv-events-config", json.dumps(config), "--recover-shadows", "2"
        options = {"model": tmp_path / "model", "env": cpu_environment(**kind.forking)}
        with Protected(kind, tmp_path, *flags, via=kind.supervisor, **options) as replica:
            follow_two_failovers(kind, replica, router)


def follow_two_failovers(kind, replica, router):
    def computes_and_announces(prompt):
        assert cached_tokens(replica, prompt) == 0
        replica.wait_until(lambda: router.cached_tokens(prompt) == 2 * BLOCK)

    def is_heard():
        cached_tokens(replica, prompt_of(BLOCK + 8, seed=9), **kept_kv.new_salt())
        return router.count_messages()

    replica.wait_for("serving")
    replica.wait_until(is_heard, interval=0.2)  # a subscription takes a moment to arrive
    computes_and_announces(KEPT)
    heard = router.count_messages()
    replica.wait_for("parked", count=2)
    assert (router.cached_tokens(KEPT), router.count_messages()) == (2 * BLOCK, heard)

    replica.kill_primary()
    assert replica.wait_for_recovery().kept_tokens >= 2 * BLOCK
    computes_and_announces(LATER)
    assert router.cached_tokens(KEPT) == cached_tokens(replica, KEPT) == 2 * BLOCK

    signal_worker(kind, signal.SIGUSR1)(replica.wait_for("serving"))  # so soon after an adoption
    computes_and_announces(UNSEEN)
    assert replica.wait_for_recovery(2).kept_tokens == 0
    assert router.cached_tokens(KEPT) == router.cached_tokens(LATER) == 0

    numbers = [int.from_bytes(number) for _, number, _ in router.messages]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert router.replay(numbers[1])[: len(numbers) - 1] == router.messages[1:]
