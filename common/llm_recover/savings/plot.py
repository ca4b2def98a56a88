"""Draws the GPU-hours that failures have lost, as they add up, with shadows and without."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from llm_recover.errors import UsageError
from llm_recover.savings.replay import SECONDS_AN_HOUR, reclaimed_hours
from llm_recover.savings.trace import Failure


def draw(failures: Sequence[Failure], pause_seconds: float, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("a plot needs matplotlib: pip install 'llm-recover[plot]'") from None
    ordered = sorted(failures, key=lambda failure: failure.time or 0)
    times = [failure.time for failure in ordered if failure.time is not None]
    days = [(time - times[0]) / (24 * SECONDS_AN_HOUR) for time in times]
    places = days or range(1, len(ordered) + 1)
    lost = [failure.gpus * failure.recovery_seconds / SECONDS_AN_HOUR for failure in ordered]
    left = [
        hours - reclaimed_hours(f, pause_seconds) for f, hours in zip(ordered, lost, strict=True)
    ]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, hours in [("As it was", lost), (f"With a pause of {pause_seconds:g} s", left)]:
        axes.step(places, list(itertools.accumulate(hours)), where="post", label=label)
    axes.set(xlabel="Days" if days else "Failures", ylabel="GPU-hours lost", ylim=(0, None))
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write the plot to {path}: {error}") from error
