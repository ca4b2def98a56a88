"""Lets one gateway at a time give its suspects their turns, where an engine has several gateways.

Otherwise a request that seems to be alone in the engine could be blamed for another host's.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from llm_recover.gateway.switch import Switch
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.followers import Followers, Member


class Floor:
    """For one serving engine. A gateway is known by its member, and the leader's by None."""

    def __init__(self, engine: str, switch: Switch, followers: Followers) -> None:
        self.engine = engine
        self._switch = switch
        self._followers = followers
        self._lock = asyncio.Lock()
        self._holder: Member | None = None
        self._go_on_here: Callable[[], None] | None = None

    async def take(self, taker: Member | None = None) -> bool:
        """Returns whether the others have left the engine idle."""
        upstream = self._switch.serving  # now: by the end of the wait it may be another engine's
        await self._lock.acquire()
        self._holder = taker
        theirs = self._followers.ask(messages.StandBack(self.engine), self._other_than(taker))
        is_idle = True
        if taker and upstream:
            self._go_on_here = upstream.entrance.go_on
            is_idle = await upstream.entrance.stand_back()
        return all([is_idle, *await theirs.of_those_left()])

    def leave(self, taker: Member | None = None) -> None:
        if not self._lock.locked() or taker is not self._holder:
            return
        self._followers.tell(messages.GoOn(self.engine), self._other_than(taker))
        if taker and self._go_on_here:
            self._go_on_here()
        self._lock.release()

    def _other_than(self, taker: Member | None) -> list[Member]:
        return [member for member in self._followers.with_api if member is not taker]


@asynccontextmanager
async def holding(
    take: Callable[[], Awaitable[bool]], leave: Callable[[], None]
) -> AsyncIterator[bool]:
    """As a gateway's entrance wants it."""
    is_idle = await take()
    try:
        yield is_idle
    finally:
        leave()
