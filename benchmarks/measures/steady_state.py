"""What protection costs while nothing fails, beside a stock engine. On a CPU, in float32."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from safetensors import safe_open

from benchmarks.measures import memory
from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import settle
from harness import engines
from harness.engines import Client, Protected, Stock
from llm_recover.contract.status import EngineStatus

_IDLE_SECONDS = 20
_STREAMS = 8
_TOKENS = 12
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class SteadyState:
    stock_rates: list[float]  # tokens a second, by round
    protected_rates: list[float]
    weight_copies: float  # in the primary and the shadow together
    parked_core_share: float
    parked_kv_bytes: int
    our_private_bytes: int  # of the supervisor, with its gateway, and GMS


def measure(setup: Setup, replica: Protected, rounds: int) -> SteadyState:
    shadow = replica.wait_for("parked")
    with setup.stock() as stock:
        stock.wait_until_up()
        parked_core_share = _core_share(shadow)
        stock_rates, protected_rates = _paired_rates(stock, replica, rounds)
        weight_copies = _weight_copies(setup, stock, replica)
    ours = [psutil.Process(replica.pid), psutil.Process(replica.status().gms.pid)]
    return SteadyState(
        stock_rates=stock_rates,
        protected_rates=protected_rates,
        weight_copies=weight_copies,
        parked_core_share=parked_core_share,
        parked_kv_bytes=memory.kv_bytes(shadow),
        our_private_bytes=sum(process.memory_full_info().uss for process in ours),
    )


def _core_share(engine: EngineStatus) -> float:
    settle()
    before = _cpu_seconds(engine)
    time.sleep(_IDLE_SECONDS)
    return (_cpu_seconds(engine) - before) / _IDLE_SECONDS


def _cpu_seconds(engine: EngineStatus) -> float:
    leader = psutil.Process(engine.pids[0])
    times = [process.cpu_times() for process in [leader, *leader.children(recursive=True)]]
    return sum(used.user + used.system for used in times)


def _paired_rates(stock: Stock, replica: Protected, rounds: int) -> tuple[list[float], list[float]]:
    """The two take turns to go first, so that a drift in the machine's speed favours neither."""
    order: list[Client] = [stock, replica]
    for server in order:  # to warm up
        _tokens_per_second(server)
    rates: dict[Client, list[float]] = {stock: [], replica: []}
    for _ in range(rounds):
        for server in order:
            rates[server].append(_tokens_per_second(server))
        order.reverse()
    return rates[stock], rates[replica]


def _tokens_per_second(server: Client) -> float:
    """Of one batch, as a stream, so that every token passes the gateway on its own."""
    time.sleep(1.1)  # until the other server has stopped spinning
    prompts = [f"Story number {number} begins:" for number in range(_STREAMS)]
    request = server.request(prompts, _TOKENS, stream=True)
    began = time.perf_counter()
    response = server.http.post("/v1/completions", json=request)
    seconds = time.perf_counter() - began
    assert response.text.endswith("[DONE]\n\n"), response.text
    return _STREAMS * _TOKENS / seconds


def _weight_copies(setup: Setup, stock: Stock, replica: Protected) -> float:
    primary = replica.wait_for("serving")
    shadow = replica.wait_for("parked")
    workers = setup.kind.workers([*primary.pids, *shadow.pids])
    (stock_worker,) = setup.kind.workers(process.pid for process in stock.processes())
    weight_bytes = _weight_bytes(setup.model)
    # A private copy would show as anonymous memory beyond what a stock worker needs for the rest.
    runtime = memory.anonymous_bytes(stock_worker) - weight_bytes - memory.kv_bytes(primary)
    private = sum(max(memory.anonymous_bytes(pid) - runtime, 0) for pid in workers)
    shared = sum(region.pss for pid in workers for region in engines.weight_regions(pid))
    return (shared + private) / weight_bytes


def _weight_bytes(model: Path) -> int:
    with safe_open(model / "model.safetensors", "numpy") as file:
        names = file.keys()
        elements = sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    return elements * _FLOAT32_BYTES
