"""The figures in the results, as tables."""

from statistics import median, quantiles

from benchmarks.evaluation.load import Request
from benchmarks.evaluation.results import RESTART, Ladder, Results, UnderLoad
from llm_recover.system.console import print_table
from llm_recover.system.units import format_bytes


def print_all(results: Results) -> None:
    for engine, ladder in [*results.ladder.items(), *results.growth.items()]:
        _print_ladder(engine, ladder)
    if results.replenish:
        _print_under_load("Replacing the shadow", results.replenish)
    if results.fleet:
        _print_under_load("Two replicas", results.fleet)


def _print_ladder(engine: str, ladder: Ladder) -> None:
    totals = ladder.totals()
    rows = [
        [method, f"{seconds:.2f} s", f"{totals[RESTART] / seconds:.1f}x"]
        for method, seconds in totals.items()
    ]
    print(f"\n{engine}, {format_bytes(ladder.weight_bytes)} of weights")
    print_table(["method", "to the first token", "faster"], rows)
    for holder, parts in ladder.memory.items():
        sizes = ", ".join(f"{part} {format_bytes(size)}" for part, size in parts.items())
        print(f"{holder}: {sizes}")


def _print_under_load(title: str, part: UnderLoad) -> None:
    """Both runs are compared over the longer one's gap, in which they got the same requests."""
    window = max(run.seconds for run in part.runs.values())
    rows = []
    for name, run in part.runs.items():
        failed = [request for request in run.requests if request.failed]
        before = [request for request in run.requests if request.sent < 0]
        after = [request for request in run.requests if 0 <= request.sent < window]
        rows.append([name, f"{run.seconds:.2f} s", len(failed), "before", *_latencies(before)])
        rows.append(["", "", "", f"next {window:.0f} s", *_latencies(after)])
    print(f"\n{title}: {part.engine}, {part.rate:.2f} requests a second")
    print_table(["", "took", "failed", "sent", "count", "ttft", "95%", "itl"], rows)


def _latencies(requests: list[Request]) -> list[str]:
    count = str(len(requests))
    done = [request for request in requests if not request.failed]
    if len(done) < 2:
        return [count, "", "", ""]
    ttfts = [request.ttft for request in done]
    percentile_95 = quantiles(ttfts, n=20, method="inclusive")[-1]
    itl = median(request.itl for request in done)
    return [count, f"{median(ttfts):.2f} s", f"{percentile_95:.2f} s", f"{itl * 1000:.0f} ms"]
