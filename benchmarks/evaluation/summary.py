"""The figures in the results, as tables."""

from statistics import median, quantiles

from benchmarks.evaluation.ladder import METHODS, RESTART
from llm_recover.system.console import print_table
from llm_recover.system.units import format_bytes


def typical(samples):
    """The sample with the median total."""
    return sorted(samples, key=lambda phases: sum(phases.values()))[len(samples) // 2]


def totals(ladder):
    order = [*METHODS, *(method for method in ladder["methods"] if method not in METHODS)]
    found = ladder["methods"]
    return {method: sum(typical(found[method]).values()) for method in order if method in found}


def _latencies(requests):
    done = [request for request in requests if not request["failed"]]
    if len(done) < 2:
        return [len(requests), "", "", ""]
    ttfts, itl = [r["ttft"] for r in done], median(r["itl"] for r in done)
    worst = quantiles(ttfts, n=20, method="inclusive")[-1]
    return [len(requests), f"{median(ttfts):.2f} s", f"{worst:.2f} s", f"{itl * 1000:.0f} ms"]


def _print_under_load(title, part):
    """Both runs are compared over the longer one's gap, in which they got the same requests."""
    rows, window = [], max(run["seconds"] for run in part["runs"].values())
    for name, run in part["runs"].items():
        requests = run["requests"]
        failed = sum(request["failed"] for request in requests)
        before = [r for r in requests if r["sent"] < 0]
        after = [r for r in requests if 0 <= r["sent"] < window]
        rows.append([name, f"{run['seconds']:.2f} s", failed, "before", *_latencies(before)])
        rows.append(["", "", "", f"next {window:.0f} s", *_latencies(after)])
    print(f"\n{title}: {part['engine']}, {part['rate']:.2f} requests a second")
    print_table(["", "took", "failed", "sent", "count", "ttft", "95%", "itl"], rows)


def print_all(results):
    for part in ("ladder", "growth"):
        for engine, ladder in results.get(part, {}).items():
            seconds = totals(ladder)
            print(f"\n{engine}, {format_bytes(ladder['weight_bytes'])} of weights")
            rows = [[m, f"{s:.2f} s", f"{seconds[RESTART] / s:.1f}x"] for m, s in seconds.items()]
            print_table(["method", "to the first token", "faster"], rows)
            for holder, parts in ladder["memory"].items():
                print(f"{holder}: {', '.join(f'{n} {format_bytes(s)}' for n, s in parts.items())}")
            for method, cause in ladder.get("failures", {}).items():
                print(f"{method} FAILED: {cause}")
    for part, title in [("replenish", "Replacing the shadow"), ("fleet", "Two replicas")]:
        if part in results:
            _print_under_load(title, results[part])
