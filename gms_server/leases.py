"""Who may use an allocation set. Pure: no I/O, no clock, no memory.

    empty, or committed with no reader --a writer is granted--> writing (old pages freed)
    writing --commit--> committed (the writer becomes a reader)
    writing --the writer leaves--> empty (its pages freed)
    committed --readers come and go--> committed
    committed with no reader --evict--> empty (pages freed)

Waiters are granted in order of arrival, skipping those that cannot be granted yet. A waiting
writer therefore never holds up a reader: an engine's recovery must not queue behind it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import StrEnum

from llm_recover.gms.protocol import Want

Claimant = Hashable  # anything that tells one client from another


class SetState(StrEnum):
    EMPTY = "empty"
    WRITING = "writing"
    COMMITTED = "committed"


class LeaseError(Exception):
    """The client's lease does not allow this."""


@dataclass(frozen=True)
class Grant:
    client: Claimant
    writable: bool


@dataclass(frozen=True)
class FreePages:
    """Free the set's pages."""


Effect = Grant | FreePages


@dataclass
class Leases:
    """Every event returns the effects to carry out, in order."""

    state: SetState = SetState.EMPTY
    writer: Claimant | None = None
    readers: set[Claimant] = field(default_factory=set)
    waiters: dict[Claimant, Want] = field(default_factory=dict)

    @property
    def evictable(self) -> bool:
        return self.state is SetState.COMMITTED and not self.readers

    def holds(self, client: Claimant) -> bool:
        return client == self.writer or client in self.readers

    def request(self, client: Claimant, want: Want) -> list[Effect]:
        if self.holds(client) or client in self.waiters:
            raise LeaseError("a connection holds one lease at most")
        self.waiters[client] = want
        return self._grant_waiters()

    def commit(self, client: Claimant) -> list[Effect]:
        if client != self.writer:
            raise LeaseError("only the writer can commit")
        self.state = SetState.COMMITTED
        self.writer = None
        self.readers.add(client)
        return self._grant_waiters()

    def leave(self, client: Claimant) -> list[Effect]:
        """The client disconnected, or gave up waiting."""
        self.waiters.pop(client, None)
        self.readers.discard(client)
        if client != self.writer:
            return self._grant_waiters()
        self.state = SetState.EMPTY
        self.writer = None
        return [FreePages(), *self._grant_waiters()]

    def evict(self) -> list[Effect]:
        if not self.evictable:
            raise LeaseError("only a committed set that nobody reads can be evicted")
        self.state = SetState.EMPTY
        return [FreePages()]

    def _grant_waiters(self) -> list[Effect]:
        effects: list[Effect] = []
        for client, want in list(self.waiters.items()):
            if self.state is SetState.COMMITTED and want is not Want.WRITE:
                self.readers.add(client)
            elif want is not Want.READ and (self.state is SetState.EMPTY or self.evictable):
                if self.state is SetState.COMMITTED:
                    effects.append(FreePages())
                self.state = SetState.WRITING
                self.writer = client
            else:
                continue
            del self.waiters[client]
            effects.append(Grant(client, writable=client == self.writer))
        return effects
