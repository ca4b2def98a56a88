"""Where a rank reads a LoRA adapter that an API server on another host has pinned."""

from pathlib import Path

from llm_recover.contract import control
from llm_recover.contract.pins import name_in
from llm_recover.engine.server.questions import ask_supervisor


def path_here(path: str) -> str:
    """It blocks."""
    is_pinned = name_in(path) != path
    if not is_pinned or Path(path).exists():
        return path
    return ask_supervisor(control.FindAdapter(path), control.Pinned).location.path
