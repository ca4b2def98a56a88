"""The lease machine, against its rules, over seeded random histories."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from gms_server.leases import FreePages, Grant, LeaseError, Leases, SetState
from llm_recover.gms.protocol import Want

clients = st.integers(0, 4)


class LeaseHistory(RuleBasedStateMachine):
    """Follows only the effects, as the store does, and knows whose bytes the pages hold."""

    def __init__(self):
        super().__init__()
        self.leases = Leases()
        self.waiting, self.reading, self.writing = {}, set(), set()
        self.pages = None  # None, "partial" or "whole"

    def follow(self, effects):
        for effect in effects:
            if isinstance(effect, FreePages):
                assert not self.reading
                assert not self.writing
                self.pages = None
                continue
            want = self.waiting.pop(effect.client)
            if effect.writable:
                assert want is not Want.READ
                assert (self.pages, self.reading, self.writing) == (None, set(), set())
                self.writing.add(effect.client)
                self.pages = "partial"
            else:
                assert want is not Want.WRITE
                assert self.pages == "whole"
                self.reading.add(effect.client)

    @rule(client=clients, want=st.sampled_from(Want))
    def request(self, client, want):
        if client in {*self.waiting, *self.reading, *self.writing}:
            with pytest.raises(LeaseError):
                self.leases.request(client, want)
            return
        self.waiting[client] = want
        was_whole = self.pages == "whole"
        self.follow(self.leases.request(client, want))
        if was_whole and want is not Want.WRITE:
            assert client in self.reading

    @rule(client=clients)
    def commit(self, client):
        if client not in self.writing:
            with pytest.raises(LeaseError):
                self.leases.commit(client)
            return
        self.writing.remove(client)
        self.reading.add(client)
        self.pages = "whole"
        self.follow(self.leases.commit(client))

    @rule(client=clients)
    def leave(self, client):
        self.waiting.pop(client, None)
        self.reading.discard(client)
        self.writing.discard(client)
        keeps = self.pages == "whole" and Want.WRITE not in self.waiting.values()
        self.follow(self.leases.leave(client))
        assert self.pages == "whole" or not keeps

    @rule()
    def evict(self):
        if self.pages != "whole" or self.reading:
            with pytest.raises(LeaseError):
                self.leases.evict()
            return
        self.follow(self.leases.evict())
        assert self.pages is None

    @invariant()
    def the_state_describes_the_pages(self):
        states = {None: SetState.EMPTY, "partial": SetState.WRITING, "whole": SetState.COMMITTED}
        assert self.leases.state is states[self.pages]
        assert bool(self.writing) == (self.pages == "partial")

    @invariant()
    def nobody_waits_without_need(self):
        for want in self.waiting.values():
            assert want is Want.WRITE or self.pages != "whole"
            assert want is Want.READ or self.reading or self.writing


TestLeaseHistory = LeaseHistory.TestCase
TestLeaseHistory.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


def test_waiting_writers_are_granted_in_order_of_arrival():
    leases = Leases()
    for client in "abc":
        leases.request(client, Want.WRITE)
    assert leases.leave("a") == [FreePages(), Grant("b", writable=True)]
