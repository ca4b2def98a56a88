"""Lets what the Responses API stores outlast an engine.

vLLM and SGLang serve that API with the same three methods, over dicts by response id. Those dicts
become parts of `records`. Each method first fetches what it needs, and saves what it has changed
before the client hears of it. They are reached only through the engine's routes and guards.
"""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from llm_recover.engine.server.records import Part, Record, Records
from llm_recover.resume.journal import current_journal

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3  # the request itself may be what ends engines

_RESPONSE = "response_store"
_BACKGROUND = "background"
_UNFINISHED = ("queued", "in_progress")


@dataclass
class _Background:
    """What another engine needs to start a response anew. It has no headers, and so no key."""

    request_type: Any
    body: bytes
    restarts_left: int
    created_at: int


class SharedResponses:
    """`serving` is the engine's object for the API, and `stores` names its dicts.

    `fail` gives a response the status "failed", and the reason if the engine has a field for one.
    """

    def __init__(
        self, serving: Any, stores: Iterable[str], fail: Callable[[Any, str], None]
    ) -> None:
        self._serving = serving
        self._fail = fail
        self._records = Records()
        self._followers: set[asyncio.Task[None]] = set()
        self._create = serving.create_responses
        self._retrieve = serving.retrieve_responses
        self._cancel = serving.cancel_responses
        serving.create_responses = self.create
        serving.retrieve_responses = self.retrieve
        serving.cancel_responses = self.cancel
        for name in stores:
            setattr(serving, name, Part(self._records, name))

    async def create(self, request: Any, raw_request: Request) -> object:
        journal = current_journal.get()
        if journal and request.store:
            request.request_id = journal.settle("the response's id", request.request_id)
        record = await self._records.get(request.request_id)
        previous = await self._previous_of(request)
        body = await raw_request.body()
        answer = await self._create(request, raw_request)
        if self._follow_task(record, previous):
            # A stream's events are gone with its engine, and a tool may not be run twice.
            runs_tools = self._serving.tool_server is not None and request.tools
            restarts = 0 if request.stream or runs_tools else MAX_RESTARTS
            created_at = record.parts[_RESPONSE].created_at
            record.parts[_BACKGROUND] = _Background(type(request), body, restarts, created_at)
        else:
            record.parts.pop(_BACKGROUND, None)  # of an earlier response with the same id
        return await self._once_saved(answer, record, previous)

    async def retrieve(self, response_id: str, **options: object) -> object:
        record = await self._records.get(response_id)
        if _is_abandoned(record):
            record.is_running = True  # at once, so that a second poll does not start it too
            await asyncio.shield(self._take_over(record))
        return await self._once_saved(await self._retrieve(response_id, **options), record)

    async def cancel(self, response_id: str) -> object:
        record = await self._records.get(response_id)
        return await self._once_saved(await self._cancel(response_id), record)

    async def _previous_of(self, request: Any) -> Record | None:
        if request.previous_response_id is None:
            return None
        return await self._records.get(request.previous_response_id)

    async def _once_saved(
        self, answer: object, record: Record, previous: Record | None = None
    ) -> object:
        await self._save(record)
        if isinstance(answer, AsyncGenerator):
            return self._events_once_saved(answer, record, previous)
        return answer

    async def _events_once_saved(
        self, events: AsyncGenerator[object, None], record: Record, previous: Record | None
    ) -> AsyncGenerator[object, None]:
        """`previous` is here so that it stays in the engine for as long as the stream."""
        async with aclosing(events):
            async for event in events:
                await self._save(record)
                yield event

    async def _save(self, record: Record) -> None:
        if (response := record.parts.get(_RESPONSE)) is None:
            return  # nothing else of it can be asked for
        if background := record.parts.get(_BACKGROUND):
            response.created_at = background.created_at
        await self._records.save(record, response.status)

    def _follow_task(self, record: Record, previous: Record | None) -> bool:
        """Returns whether the engine has a task for it in the background."""
        task = self._serving.background_tasks.get(record.id)
        if task is None:
            return False
        record.is_running = True
        follower = asyncio.create_task(self._save_after(task, record, previous))
        self._followers.add(follower)
        follower.add_done_callback(self._followers.discard)
        return True

    async def _save_after(
        self, task: asyncio.Task[None], record: Record, previous: Record | None
    ) -> None:
        """`previous` is here so that it stays in the engine for as long as the task."""
        await asyncio.wait([task])
        record.is_running = False
        await self._save(record)

    async def _take_over(self, record: Record) -> None:
        background: _Background = record.parts[_BACKGROUND]
        if background.restarts_left:
            background.restarts_left -= 1
            record.has_changed = True
            await self._save(record)  # first, since it may end this engine too
            if await self._restart(record, background):
                return
        record.is_running = False
        if _is_abandoned(record):
            self._fail(record.parts[_RESPONSE], "The engine failed while it made this response.")

    async def _restart(self, record: Record, background: _Background) -> bool:
        fields = json.loads(background.body) | {"request_id": record.id}
        try:
            request = background.request_type.model_validate(fields)
            previous = await self._previous_of(request)
            await self._create(request, None)
        except Exception:  # an engine's routes turn any of them into an error for the client
            logger.exception("a response in the background could not be started again")
            return False
        return self._follow_task(record, previous)


def _is_abandoned(record: Record) -> bool:
    if record.is_running or _BACKGROUND not in record.parts:
        return False
    return record.parts[_RESPONSE].status in _UNFINISHED
