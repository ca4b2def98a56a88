"""Gives vLLM's data-parallel coordinator a lifeline."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from vllm.v1.engine.coordinator import DPCoordinatorProc

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline

_run_stock = DPCoordinatorProc.run_coordinator


def start(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """In the launcher."""
    with patch.object(DPCoordinatorProc, "run_coordinator", run):
        original(*args, **kwargs)


def run(**settings: Any) -> None:
    line = lifeline.join(Role.COORDINATOR)
    lifeline.die_on_signals()
    with line.failures_reported():
        _run_stock(**settings)
