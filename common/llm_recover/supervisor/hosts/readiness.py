"""Makes one report of an engine's readiness from those of its API servers on several hosts."""

from llm_recover.contract import control
from llm_recover.contract.canary import Canary
from llm_recover.contract.hosts import Seat


class Readiness:
    def __init__(self) -> None:
        self._leaders: control.Ready | None = None
        self._others: dict[Seat, control.Ready] = {}

    def add(self, seat: Seat | None, ready: control.Ready, awaited: int) -> control.Ready | None:
        """The whole, once the leader's has come, which has no `seat`, and `awaited` others."""
        if seat is None:
            self._leaders = ready
        else:
            self._others[seat] = ready
        whole = self._leaders
        if whole is None or len(self._others) < awaited:
            return None
        for other in sorted(self._others, key=lambda each: each.first):
            whole = _joined(whole, self._others[other], other.name)
        return whole


def _joined(first: control.Ready, later: control.Ready, host: str) -> control.Ready:
    """Each server speaks for its own data-parallel ranks, and each host keeps its own adapters."""
    logprobs = first.canary.logprobs + later.canary.logprobs
    canary = Canary(first.canary.dtype, logprobs, max(first.canary.spread, later.canary.spread))
    loaded = {f"{name} on {host}": digest for name, digest in later.loaded.items()}
    return control.Ready(canary, first.plans + later.plans, first.adapters, first.loaded | loaded)
