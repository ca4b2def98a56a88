"""Prints the results beside their targets."""

from benchmarks.kept_kv.results import Cell, LongPrompt, Results
from llm_recover.contract.status import Recovery
from llm_recover.system.console import print_table

_LARGEST_SHARE_OF_FIRST_TOKEN = 0.1
_LARGEST_DIFFERENCE = 1e-3  # the canary's, in float32
_DECODE_STEPS = 3
_EXTRA_SECONDS = 0.15

_LONG_PROMPT_COLUMNS = "engine", "prompt", "first token", "log-probabilities"
_CELL_COLUMNS = "engine", "keep-kv", "streams", "context", "prefill", "tails", "step"
_KILL_COLUMNS = "kept tokens", "fence", "recovery", "pause", "target", ""
_MISSED = "MISSED"


def print_all(results: Results) -> bool:
    """Whether every target is met."""
    long_rows = [_long_prompt_row(engine, run) for engine, run in results.long_prompt.items()]
    cell_rows = [
        _cell_row(engine, cell) for engine, cells in results.grid.items() for cell in cells
    ]
    for columns, rows in [(_LONG_PROMPT_COLUMNS, long_rows), (_CELL_COLUMNS, cell_rows)]:
        if rows:
            print()
            print_table([*columns, *_KILL_COLUMNS], rows)
    return not any(_MISSED in row for row in long_rows + cell_rows)


def _cell_row(engine: str, cell: Cell) -> list[str]:
    place = [engine, "on" if cell.keep_kv else "off", str(cell.streams), str(cell.context)]
    times = map(_ms, [cell.prefill, cell.tails, cell.decode_step])
    row = [*place, *times, *_kill(cell.recovery, cell.pause)]
    if not cell.keep_kv:
        return [*row, "", ""]
    target = cell.tails + _DECODE_STEPS * cell.decode_step + _EXTRA_SECONDS
    is_met = cell.pause <= target and cell.recovery.kept_tokens > 0
    return [*row, _ms(target), "" if is_met else _MISSED]


def _long_prompt_row(engine: str, run: LongPrompt) -> list[str]:
    target = _LARGEST_SHARE_OF_FIRST_TOKEN * run.first_token
    is_equal = run.has_same_tokens and run.largest_difference <= _LARGEST_DIFFERENCE
    likeness = f"within {run.largest_difference:.1g}" if run.has_same_tokens else "other tokens"
    row = [engine, str(run.prompt_tokens), _ms(run.first_token), likeness]
    verdict = "" if is_equal and run.pause <= target else _MISSED
    return [*row, *_kill(run.recovery, run.pause), _ms(target), verdict]


def _kill(recovery: Recovery, pause: float) -> list[str]:
    """The fence is a part of the recovery, and that is a part of the pause."""
    times = [recovery.phases.get("fence", 0), recovery.seconds, pause]
    return [str(recovery.kept_tokens), *map(_ms, times)]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"
