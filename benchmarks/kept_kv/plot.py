"""Draws the grid: a column for each engine, and a row for each number of streams."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from benchmarks.kept_kv.results import Cell, Results

_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
# By whether the cache is kept. The colours are distinct also to the colour-blind.
_COLOURS = {False: "#d55e00", True: "#0072b2"}
_LABELS = {False: "prefilled again (keep-kv off)", True: "KV cache kept"}


def draw(results: Results, path: Path) -> None:
    engines = [engine for engine in _NAMES if engine in results.grid]
    all_cells = [cell for cells in results.grid.values() for cell in cells]
    counts = sorted({cell.streams for cell in all_cells})
    contexts = sorted({cell.context for cell in all_cells})
    figure, rows = plt.subplots(
        len(counts),
        len(engines),
        figsize=(10, 1.4 + 2.2 * len(counts)),
        sharex=True,
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    legend = {}
    for axes, count in zip(rows, counts, strict=True):
        for axis, engine in zip(axes, engines, strict=True):
            _draw_lines(axis, [cell for cell in results.grid[engine] if cell.streams == count])
            axis.set_title(f"{_NAMES[engine]}, {count} {'stream' if count == 1 else 'streams'}")
            lines, labels = axis.get_legend_handles_labels()
            legend.update(zip(labels, lines, strict=True))
        longest = max(cell.pause for cell in all_cells if cell.streams == count)
        axes[0].set(ylabel="longest pause, s", ylim=(0, 1.1 * longest))
    for axis in rows[-1]:
        axis.set_xticks(contexts, [f"{context:,}" for context in contexts])
        # With room for the figures at the lines' ends.
        axis.set(xlabel="tokens of context in each stream", xlim=(0, 1.18 * contexts[-1]))
    title = "How long streams pause when their engine is killed"
    figure.suptitle(f"{title}\nA tiny seeded model; {results.hardware}", fontsize=11)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def _draw_lines(axis: Axes, cells: list[Cell]) -> None:
    axis.grid(axis="y", alpha=0.3)
    axis.spines[["top", "right"]].set_visible(False)
    for keep_kv, colour in _COLOURS.items():
        points = [(cell.context, cell.pause) for cell in cells if cell.keep_kv == keep_kv]
        if not points:
            continue
        contexts, pauses = zip(*points, strict=True)
        label = _LABELS[keep_kv]
        axis.plot(contexts, pauses, "o-", color=colour, linewidth=2, label=label, clip_on=False)
        beside = {"xytext": (8, 0), "textcoords": "offset points"}
        axis.annotate(
            _format_seconds(pauses[-1]), points[-1], color=colour, weight="bold", **beside
        )


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
