"""What a plugin finds in a command with the engine's own parser, for `llm-recover check`."""

from msgspec import Struct


class StepShape(Struct):
    """What decides the memory that one rank needs for its largest step."""

    tokens: int
    requests: int
    hidden_size: int
    intermediate_size: int  # this rank's share
    vocabulary_size: int


class Inspection(Struct):
    causes: list[str] = []  # why it cannot be protected, each with its way out
    unchecked: list[str] = []
    forced: list[str] = []  # what recovery sets, whatever the command says
    processes: int = 0  # of one engine
    step: StepShape | None = None
