"""Tells the supervisor when a session can no longer be opened again in another engine.

Its history lies in the scheduler alone. An empty session in its place would answer as if the
conversation had just begun; without one, SGLang tells the client that it does not exist.
"""

import asyncio

from sglang.srt.managers.io_struct import (
    CloseSessionReqInput,
    OpenSessionReqInput,
    TokenizedGenerateReqInput,
)

from llm_recover.contract.client_state import Setting
from llm_recover.contract.control import SettingChanged
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from sglang_recover.routes import session_subject

_HISTORY = Setting("the history of an open session", call=None)

_idle_limits: dict[str, float | None] = {}  # in seconds, for each open session
_timers: dict[str, asyncio.TimerHandle] = {}


def notice(message: object) -> None:
    """For each message to the scheduler."""
    if isinstance(message, OpenSessionReqInput):
        _idle_limits.setdefault(message.session_id, message.timeout)
        _restart_timer(message.session_id)
    elif isinstance(message, CloseSessionReqInput):
        _end(message.session_id)
    elif isinstance(message, TokenizedGenerateReqInput) and message.session_params:
        _note_use(message.session_params.id)


def _note_use(session_id: str) -> None:
    if session_id in _idle_limits:
        _report(session_id, _HISTORY)
        _restart_timer(session_id)


def _restart_timer(session_id: str) -> None:
    """SGLang closes an idle session without a word."""
    _stop_timer(session_id)
    if (seconds := _idle_limits[session_id]) is not None:
        _timers[session_id] = asyncio.get_running_loop().call_later(seconds, _end, session_id)


def _stop_timer(session_id: str) -> None:
    if timer := _timers.pop(session_id, None):
        timer.cancel()


def _end(session_id: str) -> None:
    _stop_timer(session_id)
    _idle_limits.pop(session_id, None)
    _report(session_id, None)


def _report(session_id: str, setting: Setting | None) -> None:
    lifeline.join(Role.SERVER).send(SettingChanged(session_subject(session_id), setting))
