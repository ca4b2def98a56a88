"""Gives the API server its role, and passes each request with a peer through it."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_disagg

from llm_recover.resume.journal import Journal
from sglang_recover.server.disaggregation import transfers
from sglang_recover.server.disaggregation.decode import DecodeRole
from sglang_recover.server.outputs import Output
from sglang_recover.server.schedulers import Schedulers

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    from sglang_recover.server.disaggregation.prefill import PrefillRole

_role: PrefillRole | DecodeRole | None = None


def leave_bootstrap_port(original: object) -> None:
    """Its import takes seconds, which a promotion does not have."""
    if get_disagg().disaggregation_mode == "prefill":
        import sglang_recover.server.disaggregation.prefill  # noqa: F401


async def take_role(manager: TokenizerManager, schedulers: Schedulers) -> None:
    global _role
    if get_disagg().disaggregation_mode == "decode":
        _role = DecodeRole(manager, schedulers)
    elif get_disagg().disaggregation_mode == "prefill":
        from sglang_recover.server.disaggregation.prefill import PrefillRole

        _role = PrefillRole(manager)
        await _role.listen()


def begin(journal: Journal, request: TokenizedGenerateReqInput, output: list[int]) -> None:
    """Before the request goes to the scheduler. `output` is what earlier engines have generated."""
    if _role and transfers.has_peer(request):
        journal.generations[_key(request.rid)] = _role.begin(journal, request, output)


def outputs(
    journal: Journal, rid: str, live: AsyncGenerator[Output, None]
) -> AsyncGenerator[Output, None]:
    transfer: transfers.Transfer | None = journal.generations.pop(_key(rid), None)
    return transfer.outputs(live) if transfer else live


def _key(rid: str) -> str:
    return f"the transfer of {rid}"
