"""The lifelines of one engine, and which of them an operation goes to."""

import asyncio
from collections.abc import Callable, Iterator

from llm_recover.contract.operations import AnswerT, Operation
from llm_recover.contract.roles import Place, Role
from llm_recover.supervisor.engines.link import CommandError, Link


class Links:
    def __init__(self) -> None:
        self.rank_count: int | None = None  # those on this host, once the engine is ready
        self._links: list[Link] = []

    def __iter__(self) -> Iterator[Link]:
        return iter(self._links)

    def __len__(self) -> int:
        return len(self._links)

    @property
    def servers(self) -> list[Link]:
        return [link for link in self._links if link.role is Role.SERVER]

    @property
    def all_servers(self) -> list[Link]:
        return [link for link in self._links if link.role in (Role.SERVER, Role.FURTHER_SERVER)]

    @property
    def data_parallel_ranks(self) -> set[int]:
        return {link.place.dp for link in self._links}

    def add(self, link: Link) -> None:
        self._links.append(link)

    def clear(self) -> None:
        self._links = []

    async def ask_server(self, operation: Operation[AnswerT]) -> AnswerT:
        if len(self.servers) != 1:
            raise CommandError(f"it must have one API server, and {len(self.servers)} have joined")
        return await self.servers[0].ask(operation)

    async def ask_ranks(self, make: Callable[[int, Place], Operation[AnswerT]]) -> list[AnswerT]:
        """`make` takes a rank's number and place. Even after an error, none is still at work."""
        holders = self._holders()
        calls = [
            holders[place].ask(make(number, place)) for number, place in enumerate(sorted(holders))
        ]
        answers = []
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            answers.append(outcome)
        return answers

    def _holders(self) -> dict[Place, Link]:
        holders: dict[Place, Link] = {}
        for link in self._links:
            for place in link.ranks:
                if place in holders:
                    raise CommandError(f"both {holders[place]} and {link} hold {place}")
                holders[place] = link
        if len(holders) != self.rank_count:
            raise CommandError(f"{len(holders)} of its {self.rank_count} rank(s) have joined")
        return holders
