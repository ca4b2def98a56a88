"""What results.json holds. Times are in seconds."""

from msgspec import Struct

from llm_recover.contract.status import Recovery


class LongPrompt(Struct):
    """One stream of the trained model."""

    prompt_tokens: int
    first_token: float
    pause: float
    has_same_tokens: bool  # as the unbroken run
    largest_difference: float  # in a log-probability
    recovery: Recovery


class Cell(Struct):
    """One kill under streams of the seeded model."""

    keep_kv: bool
    streams: int
    context: int  # the tokens of each prompt
    prefill: float  # of all prompts, uncached
    tails: float  # the same again, when only what fills no block is uncached
    decode_step: float
    pause: float  # the longest in any stream
    recovery: Recovery

    @property
    def place(self) -> tuple[bool, int, int]:
        return self.keep_kv, self.streams, self.context


class Results(Struct):
    hardware: str = ""
    long_prompt: dict[str, LongPrompt] = {}  # by engine
    grid: dict[str, list[Cell]] = {}

    def add_cell(self, engine: str, cell: Cell) -> None:
        """It replaces an earlier run's."""
        others = [other for other in self.grid.get(engine, []) if other.place != cell.place]
        self.grid[engine] = sorted([*others, cell], key=lambda each: each.place)
