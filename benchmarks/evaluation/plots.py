"""Draws the results."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.evaluation.results import LoadedRun, Results, UnderLoad
from benchmarks.measures.timing import PHASES
from llm_recover.system.units import GIB, format_bytes

_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
# Distinct also to the colour-blind.
_BLUE = "#0072b2"
_SKY_BLUE = "#56b4e9"
_ORANGE = "#e69f00"
_RED = "#d55e00"
_COLOURS = "#999999", _BLUE, _SKY_BLUE, _ORANGE, "#f0e442", _RED, "#009e73", "#cc79a7"


def draw_all(results: Results, directory: Path) -> None:
    figures = {}
    if results.ladder:
        figures["recovery"] = _recovery(results)
        figures["memory"] = _memory(results)
    if results.ladder.keys() & results.growth.keys():
        figures["growth"] = _growth(results)
    if results.replenish:
        title = "Replacing a used shadow"
        figures["replenish"] = _timelines(results, results.replenish, title, gap="no shadow")
    if results.fleet:
        title = "Two replicas behind HAProxy, one killed"
        figures["fleet"] = _timelines(results, results.fleet, title, gap="one replica")
    for name, figure in figures.items():
        figure.savefig(directory / f"{name}.png", dpi=100)


def _recovery(results: Results) -> Figure:
    title = f"From SIGKILL to the first token, {results.model}"
    figure, (axes,) = _figure(title, results, rows=1, columns=len(results.ladder), height=4)
    for axis, (engine, ladder) in zip(axes, results.ladder.items(), strict=True):
        _stack(axis, ladder.typical(), PHASES, _format_seconds)
        axis.set(title=_NAMES[engine], xlabel="seconds")
    _legend(figure, axes[0])
    return figure


def _growth(results: Results) -> Figure:
    engines = [engine for engine in results.growth if engine in results.ladder]
    title = "From SIGKILL to the first token, by the size of the weights"
    figure, (axes,) = _figure(title, results, rows=1, columns=len(engines), height=4)
    for axis, engine in zip(axes, engines, strict=True):
        small = results.ladder[engine]
        large = results.growth[engine]
        methods = [method for method in small.totals() if method in large.methods]
        for ladder, offset, colour in [(small, -0.2, _SKY_BLUE), (large, 0.2, _BLUE)]:
            seconds = [ladder.totals()[method] for method in methods]
            places = [row + offset for row in range(len(methods))]
            label = f"{ladder.weight_bytes / GIB:.1f} GiB of weights"
            drawn = axis.barh(places, seconds, 0.4, color=colour, label=label)
            axis.bar_label(drawn, fmt="{:.1f} s", padding=3, fontsize=9)
        axis.set_yticks(range(len(methods)), methods)
        axis.set(title=_NAMES[engine], xlabel="seconds")
        axis.margins(x=0.2)
        axis.invert_yaxis()
    _legend(figure, axes[0])
    return figure


def _memory(results: Results) -> Figure:
    bars = {}
    for engine, ladder in results.ladder.items():
        for holder, sizes in ladder.memory.items():
            name = f"{_NAMES[engine]} {holder[0].lower()}{holder[1:]}"
            bars[name] = {part: size / GIB for part, size in sizes.items()}
    parts = list(dict.fromkeys(part for bar in bars.values() for part in bar))
    title = f"Memory by part, {results.model}"
    figure, ((axis,),) = _figure(title, results, rows=1, columns=1, height=3.5)
    _stack(axis, bars, parts, lambda gib: format_bytes(round(gib * GIB)))
    axis.set(xlabel="GiB")
    _legend(figure, axis)
    return figure


def _timelines(results: Results, part: UnderLoad, title: str, gap: str) -> Figure:
    """A column for each run. `gap` names the time from the kill until the loss is made good."""
    title = f"{title}: {_NAMES[part.engine]}, {part.rate:.1f} requests a second"
    figure, (upper, lower) = _figure(
        title, results, rows=2, columns=len(part.runs), height=5.5, share_rows=True
    )
    for ttft_axis, itl_axis, (name, run) in zip(upper, lower, part.runs.items(), strict=True):
        done = [request for request in run.requests if not request.failed]
        _timeline(ttft_axis, run, [request.ttft for request in done], gap)
        _timeline(itl_axis, run, [request.itl for request in done], gap)
        failed = len(run.requests) - len(done)
        ttft_axis.set(title=f"{name}: {run.seconds:.2f} s, {failed} failed")
        itl_axis.set(xlabel="sent, in seconds after the kill")
    upper[0].set(ylabel="first token, s", ylim=0)
    lower[0].set(ylabel="mean between tokens, s", ylim=0)
    _legend(figure, upper[0])
    return figure


def _timeline(axis: Axes, run: LoadedRun, latencies: list[float], gap: str) -> None:
    """`latencies` has one value for each request that did not fail."""
    done = [request.sent for request in run.requests if not request.failed]
    failed = [request.sent for request in run.requests if request.failed]
    axis.axvspan(0, run.seconds, color=_ORANGE, alpha=0.3, label=gap)
    axis.plot(done, latencies, ".", color=_BLUE, label="a request")
    near_the_top = [0.95] * len(failed)
    transform = axis.get_xaxis_transform()  # y is then a share of the height
    axis.plot(failed, near_the_top, "x", color=_RED, transform=transform, label="a failed request")


def _figure(
    title: str, results: Results, rows: int, columns: int, height: float, share_rows: bool = False
) -> tuple[Figure, list[list[Axes]]]:
    figure, axes = plt.subplots(
        rows,
        columns,
        figsize=(10, height),
        squeeze=False,
        layout="constrained",
        sharex=True,
        sharey="row" if share_rows else False,
    )
    figure.suptitle(f"{title}\n{results.hardware}", fontsize=11)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes.tolist()


def _stack(
    axis: Axes,
    bars: Mapping[str, Mapping[str, float]],
    parts: Sequence[str],
    format_total: Callable[[float], str],
) -> None:
    """`bars` maps each bar's name to the sizes of its parts."""
    ends = [0.0] * len(bars)
    for part, colour in zip(parts, _COLOURS, strict=False):
        sizes = [bar.get(part, 0) for bar in bars.values()]
        drawn = axis.barh(list(bars), sizes, left=ends, color=colour, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    axis.bar_label(drawn, list(map(format_total, ends)), padding=3)
    axis.set_xlim(0, max(1.2 * max(ends), axis.get_xlim()[1]))
    axis.invert_yaxis()


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds > 1 else f"{seconds:.2f} s"


def _legend(figure: Figure, axis: Axes) -> None:
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=4)
