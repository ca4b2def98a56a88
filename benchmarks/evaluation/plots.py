"""Draws the results."""

import matplotlib.pyplot as plt

from benchmarks.evaluation.laps import PHASES
from benchmarks.evaluation.summary import totals, typical
from llm_recover.system.units import GIB, format_bytes

_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
# Distinct also to the colour-blind.
_COLOURS = "#999999", "#0072b2", "#56b4e9", "#e69f00", "#f0e442", "#d55e00", "#009e73", "#cc79a7"


def _figure(title, results, rows, columns, height, **shared):
    figure, axes = plt.subplots(
        rows, columns, figsize=(10, height), squeeze=False, layout="constrained", **shared
    )
    figure.suptitle(f"{title}\n{results['hardware']}", fontsize=11)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _stack(axis, bars, parts, label):
    """`bars` maps names to parts to sizes."""
    ends = [0.0] * len(bars)
    for part, colour in zip(parts, _COLOURS, strict=False):
        sizes = [bar.get(part, 0) for bar in bars.values()]
        drawn = axis.barh(list(bars), sizes, left=ends, color=colour, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    axis.bar_label(drawn, list(map(label, ends)), padding=3)
    axis.set_xlim(0, max(1.2 * max(ends), axis.get_xlim()[1]))
    axis.invert_yaxis()


def _legend(figure, axis):
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def recovery(results):
    ladders, title = results["ladder"], f"From SIGKILL to the first token, {results['model']}"
    figure, (axes,) = _figure(title, results, 1, len(ladders), 4, sharex=True)
    for axis, (engine, ladder) in zip(axes, ladders.items(), strict=True):
        bars = {method: typical(ladder["methods"][method]) for method in totals(ladder)}
        _stack(axis, bars, PHASES, lambda seconds: f"{seconds:.{1 if seconds > 1 else 2}f} s")
        axis.set(title=_NAMES[engine], xlabel="seconds")
    _legend(figure, axes[0])
    return figure


def growth(results):
    engines = [engine for engine in results["growth"] if engine in results["ladder"]]
    title = "From SIGKILL to the first token, by the size of the weights"
    figure, (axes,) = _figure(title, results, 1, len(engines), 4, sharex=True)
    for axis, engine in zip(axes, engines, strict=True):
        for part, offset, colour in [("ladder", -0.2, _COLOURS[2]), ("growth", 0.2, _COLOURS[1])]:
            ladder = results[part][engine]
            methods = [m for m in totals(results["ladder"][engine]) if m in ladder["methods"]]
            seconds = [totals(ladder)[method] for method in methods]
            places = [row + offset for row in range(len(methods))]
            label = f"{ladder['weight_bytes'] / GIB:.1f} GiB of weights"
            drawn = axis.barh(places, seconds, 0.4, color=colour, label=label)
            axis.bar_label(drawn, fmt="{:.1f} s", padding=3, fontsize=9)
        axis.set_yticks(range(len(methods)), methods)
        axis.set(title=_NAMES[engine], xlabel="seconds")
        axis.margins(x=0.2)
        axis.invert_yaxis()
    _legend(figure, axes[0])
    return figure


def memory(results):
    bars = {
        f"{_NAMES[engine]} {holder[0].lower()}{holder[1:]}": {n: s / GIB for n, s in parts.items()}
        for engine, ladder in results["ladder"].items()
        for holder, parts in ladder["memory"].items()
    }
    figure, ((axis,),) = _figure(f"Memory by part, {results['model']}", results, 1, 1, 3.5)
    parts = list({part: None for bar in bars.values() for part in bar})
    _stack(axis, bars, parts, lambda size: format_bytes(size * GIB))
    axis.set(xlabel="GiB")
    _legend(figure, axis)
    return figure


def _timeline(results, part, title, gap):
    runs, engine = results[part]["runs"], _NAMES[results[part]["engine"]]
    title = f"{title}: {engine}, {results[part]['rate']:.1f} requests a second"
    figure, axes = _figure(title, results, 2, len(runs), 5.5, sharex=True, sharey="row")
    for column, (name, run) in zip(axes.T, runs.items(), strict=True):
        done = [request for request in run["requests"] if not request["failed"]]
        failed = [request["sent"] for request in run["requests"] if request["failed"]]
        for axis, key in zip(column, ("ttft", "itl"), strict=True):
            axis.axvspan(0, run["seconds"], color=_COLOURS[3], alpha=0.3, label=gap)
            times, values = [r["sent"] for r in done], [r[key] for r in done]
            axis.plot(times, values, ".", color=_COLOURS[1], label="a request")
            on_top = {"transform": axis.get_xaxis_transform(), "label": "a failed request"}
            axis.plot(failed, [0.95] * len(failed), "x", color=_COLOURS[5], **on_top)
        column[0].set(title=f"{name}: {run['seconds']:.2f} s, {len(failed)} failed")
        column[1].set(xlabel="sent, in seconds after the kill")
    axes[0, 0].set(ylabel="first token, s", ylim=0)
    axes[1, 0].set(ylabel="mean between tokens, s", ylim=0)
    _legend(figure, axes[0, 0])
    return figure


def replenish(results):
    return _timeline(results, "replenish", "Replacing a used shadow", "no shadow")


def fleet(results):
    return _timeline(results, "fleet", "Two replicas behind HAProxy, one killed", "one replica")


def draw_all(results, directory):
    needs = {recovery: ["ladder"], memory: ["ladder"], growth: ["ladder", "growth"]}
    for draw, parts in (needs | {replenish: ["replenish"], fleet: ["fleet"]}).items():
        if all(part in results for part in parts):
            draw(results).savefig(directory / f"{draw.__name__}.png", dpi=100)
