"""A prefill and a decode server of SGLang, behind its router and joined by real Mooncake."""

import os
import signal

import pytest

from harness.engines import SGLANG, Protected, Stock, cpu_environment
from harness.neighbours import Router, with_neighbours
from harness.servers import free_port
from tests.engines import kept_kv

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(1500)]

PROMPT = "Name three rivers and the seas that they flow into. " * 15
TOKENS = 120


def start(role, directory, model, *flags):
    flags = *SGLANG.cpu_flags, "--disaggregation-mode", role, *flags
    env = with_neighbours(cpu_environment(**SGLANG.forking))
    return Protected(SGLANG, directory / role, *flags, model=model, env=env, via=SGLANG.supervisor)


def streamed(server, faults=None):
    return kept_kv.stream(server, PROMPT, TOKENS, faults)[0]


def whole(server):
    return server.complete(PROMPT, TOKENS)["text"]


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    options = {"model": model, "env": cpu_environment(**SGLANG.forking)}
    with Stock(SGLANG, tmp_path_factory.mktemp("stock"), *SGLANG.cpu_flags, **options) as stock:
        return {ask: ask(stock.wait_until_up()) for ask in (streamed, whole)}


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("fleet"), free_port()
    with (
        start("prefill", directory, model, "--disaggregation-bootstrap-port", port) as prefill,
        start("decode", directory, model) as decode,
    ):
        prefill.wait_for("serving")
        decode.wait_for("serving")
        flags = "--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url
        with Router(SGLANG, directory / "router", *flags) as router:
            router.wait_for_servers(prefill, decode)
            yield {"prefill": prefill, "decode": decode, "router": router}


def test_the_pair_answers_as_one_stock_server_does(fleet, expected):
    assert {ask: ask(fleet["router"]) for ask in expected} == expected


@pytest.mark.parametrize("stopped", ["decode", "prefill"])
@pytest.mark.parametrize("killed", ["decode", "prefill"])
def test_a_kill_loses_neither_a_stream_nor_requests_that_wait(
    killed, stopped, fleet, expected, background
):
    """The side that is not stopped has done its part of the handshake by the time of the kill."""
    router, victim = fleet["router"], fleet[killed]
    victim.wait_for("parked")
    earlier = len(victim.status().recoveries)
    (scheduler,) = SGLANG.workers(fleet[stopped].wait_for("serving").pids)
    waiting = {}

    def stop_then_kill():
        os.kill(scheduler, signal.SIGSTOP)
        waiting.update({ask: background(ask, router) for ask in expected})
        with pytest.raises(TimeoutError):
            waiting[whole].result(timeout=1)
        victim.kill_primary()
        if stopped != killed:
            os.kill(scheduler, signal.SIGCONT)

    assert streamed(router, {8: stop_then_kill}) == expected[streamed]
    assert {ask: answer.result(timeout=60) for ask, answer in waiting.items()} == expected
    assert victim.wait_for_recovery(earlier + 1).path == "shadow"
    assert {ask: ask(router) for ask in expected} == expected
    assert len(router.healthy_servers()) == 2
