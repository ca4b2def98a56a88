"""Draws the grid: a panel for each engine, and a line for each setting and number of streams."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.kept_kv.results import Cell, Results

_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
# By whether the cache is kept. They are distinct also to the colour-blind.
_COLOURS = {True: "#0072b2", False: "#d55e00"}
_SETTINGS = {True: "KV cache kept", False: "keep-kv off"}
_LINE_STYLES = "-", "--", ":", "-."  # from the most streams to the fewest


def draw(results: Results, path: Path) -> None:
    engines = [engine for engine in _NAMES if engine in results.grid]
    figure, (axes,) = plt.subplots(
        1, len(engines), figsize=(10, 4.6), sharey=True, squeeze=False, layout="constrained"
    )
    counts = {cell.streams for cells in results.grid.values() for cell in cells}
    styles = dict(zip(sorted(counts, reverse=True), itertools.cycle(_LINE_STYLES)))
    legend = {}
    for axis, engine in zip(axes, engines, strict=True):
        _draw_lines(axis, results.grid[engine], styles)
        _draw_frame(axis, results.grid[engine], _NAMES[engine])
        lines, labels = axis.get_legend_handles_labels()
        legend.update(zip(labels, lines, strict=True))
    axes[0].set_ylabel("longest pause in any stream")
    title = "How long streams pause when their engine is killed"
    figure.suptitle(f"{title}\nA tiny seeded model; {results.hardware}", fontsize=11)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def _draw_lines(axis: Axes, cells: list[Cell], styles: dict[int, str]) -> None:
    for keep_kv, (count, style) in itertools.product([False, True], styles.items()):
        line = [cell for cell in cells if (cell.keep_kv, cell.streams) == (keep_kv, count)]
        if not line:
            continue
        contexts = [cell.context for cell in line]
        pauses = [cell.pause for cell in line]
        colour = _COLOURS[keep_kv]
        label = f"{_SETTINGS[keep_kv]}, {count} {'stream' if count == 1 else 'streams'}"
        axis.plot(contexts, pauses, style, marker="o", color=colour, linewidth=2, label=label)
        end = contexts[-1], pauses[-1]
        beside = {"xytext": (8, 0), "textcoords": "offset points", "va": "center"}
        axis.annotate(_format_seconds(pauses[-1]), end, color=colour, fontweight="bold", **beside)


def _draw_frame(axis: Axes, cells: list[Cell], title: str) -> None:
    contexts = sorted({cell.context for cell in cells})
    axis.set(title=title, xscale="log", yscale="log", xlabel="tokens of context in each stream")
    axis.set_xticks(contexts, [f"{context:,}" for context in contexts])
    axis.set_xlim(contexts[0] / 1.25, contexts[-1] * 2)  # room for the figures at the lines' ends
    axis.xaxis.set_minor_locator(NullLocator())
    axis.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g} s"))
    axis.tick_params("y", which="minor", labelleft=False)
    axis.grid(axis="y", alpha=0.3)
    axis.spines[["top", "right"]].set_visible(False)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
