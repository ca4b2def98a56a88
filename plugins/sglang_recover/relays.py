"""What runs in the processes that only pass messages on: the detokenizer and the DP controller."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING
from unittest.mock import patch

from sglang.srt.server_args import PortArgs

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline, progress
from sglang_recover import leftovers

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.detokenizer_manager import DetokenizerManager

_Loop = Callable[..., None]


def detokenize(original: _Loop, detokenizer: DetokenizerManager) -> None:
    _run_watched(original, detokenizer, Role.DETOKENIZER)


def detokenize_for_several(original: _Loop, detokenizer: DetokenizerManager) -> None:
    _run_watched(original, detokenizer, Role.DETOKENIZER)


def start_controller(original: _Loop, *args: object, **kwargs: object) -> None:
    reporting = functools.partial(leftovers.report, PortArgs.init_new)
    with (
        lifeline.join(Role.COORDINATOR).failures_reported(),
        patch.object(PortArgs, "init_new", reporting),
    ):
        original(*args, **kwargs)


def control(original: _Loop, controller: DataParallelController) -> None:
    _run_watched(original, controller, Role.COORDINATOR)


def _run_watched(
    loop: _Loop, relay: DetokenizerManager | DataParallelController, role: Role
) -> None:
    dispatch = relay._request_dispatcher

    def watched_dispatch(message: object) -> object:
        with progress.quick_task():
            return dispatch(message)

    relay._request_dispatcher = watched_dispatch
    with lifeline.join(role).failures_reported():
        loop(relay)
