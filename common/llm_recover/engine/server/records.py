"""An engine's view of the stored responses, which lie in the supervisor.

A record has all that the engine keeps under one response's id. The engine has it only as long as
something refers to it: a request, a stream or a task in the background.
"""

import asyncio
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from llm_recover.contract import control
from llm_recover.engine.server.questions import ask_supervisor
from llm_recover.errors import RecoverError

logger = logging.getLogger(__name__)


class Record:
    def __init__(self, response_id: str) -> None:
        self.id = response_id
        self.parts: dict[str, Any] = {}
        self.has_changed = False
        self.saved_status: str | None = None  # engines change a response's status in place
        self.is_loaded = False
        self.is_running = False  # in a task of this engine's
        self.lock = asyncio.Lock()


class Records:
    def __init__(self) -> None:
        self.in_use: WeakValueDictionary[str, Record] = WeakValueDictionary()
        self._unshared: dict[str, Record] = {}  # the supervisor lacks these, so they stay here
        self._caller = ThreadPoolExecutor(1, "responses")  # one, so that saves stay in order

    async def get(self, response_id: str) -> Record:
        """It has no parts if there is no such response."""
        record = self.in_use.setdefault(response_id, Record(response_id))
        async with record.lock:
            if not record.is_loaded:
                loop = asyncio.get_running_loop()
                record.parts = await loop.run_in_executor(self._caller, _fetch, response_id)
                record.is_loaded = True
        return record

    async def save(self, record: Record, status: str) -> None:
        """Returns once the supervisor has the record as it is now."""
        async with record.lock:
            if not record.has_changed and status == record.saved_status:
                return
            record.has_changed = False
            record.saved_status = None  # until it has arrived, since this may be cancelled
            try:
                message = control.SaveResponse(record.id, pickle.dumps(record.parts))
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._caller, ask_supervisor, message, control.Saved)
            except (pickle.PicklingError, TypeError, RecoverError, OSError) as error:
                logger.warning("a stored response will end with this engine: %s", error)
                self._unshared[record.id] = record
            else:
                self._unshared.pop(record.id, None)
            record.saved_status = status


class Part:
    """Stands in for one of an engine's dicts by response id, as far as engines use those."""

    def __init__(self, records: Records, name: str) -> None:
        self._records = records.in_use
        self._name = name

    def get(self, response_id: str | None, default: object = None) -> object:
        record = None if response_id is None else self._records.get(response_id)
        return record.parts.get(self._name, default) if record else default

    def __getitem__(self, response_id: str) -> object:
        return self._records[response_id].parts[self._name]

    def __setitem__(self, response_id: str, value: object) -> None:
        record = self._records[response_id]
        record.parts[self._name] = value
        record.has_changed = True


def _fetch(response_id: str) -> dict[str, Any]:
    found = ask_supervisor(control.FindResponse(response_id), control.FoundResponse).record
    # Only this replica's engines can have written it.
    parts: dict[str, Any] = {} if found is None else pickle.loads(found)
    return parts
