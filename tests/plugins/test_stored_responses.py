"""The shared store of responses, under a Responses API that works as the engines' do."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from llm_recover.contract import control
from llm_recover.engine.server import records
from llm_recover.engine.server.responses import MAX_RESTARTS, SharedResponses
from llm_recover.supervisor.client_state.responses import StoredResponses


class Request(BaseModel):
    request_id: str = "a"
    input: str = "Hello"
    previous_response_id: str | None = None
    background: bool = False
    store: bool = True
    stream: bool = False
    tools: list[str] = []


class Engine:
    """Its responses in the background end once it `may_finish`."""

    def __init__(self, clock=0, tool_server=None):
        self.tool_server = tool_server
        self.background_tasks = {}
        self.may_finish = asyncio.Event()
        self.starts = 0
        self._clock = clock
        SharedResponses(self, ["response_store", "msg_store"], self._fail)

    async def post(self, **fields):
        request = Request(**fields)

        async def body():
            return request.model_dump_json().encode()

        return await self.create_responses(request, SimpleNamespace(body=body))

    async def create_responses(self, request, raw_request):
        self.starts += 1
        history = self.msg_store.get(request.previous_response_id) or []
        self.msg_store[request.request_id] = [*history, request.input]
        if request.background:
            self.background_tasks[request.request_id] = asyncio.create_task(self._finish(request))
            return self._store(request, "queued")
        return self._events(request) if request.stream else self._store(request, "completed")

    async def retrieve_responses(self, response_id):
        return self.response_store.get(response_id)

    async def cancel_responses(self, response_id):
        self.response_store[response_id].status = "cancelled"

    async def status(self):
        return (await self.retrieve_responses("a")).status

    async def _events(self, request):
        yield "created"
        yield self._store(request, "completed").status

    async def _finish(self, request):
        await self.may_finish.wait()
        self._store(request, "completed")

    def _store(self, request, status):
        said = self.msg_store[request.request_id]
        response = SimpleNamespace(status=status, said=said, created_at=self._clock)
        self.response_store[request.request_id] = response
        return response

    def _fail(self, response, reason):
        response.status = "failed"


@pytest.fixture(autouse=True)
def supervisor(monkeypatch):
    store = StoredResponses(max_bytes=2000)

    def ask(question, reply_type):
        if isinstance(question, control.FindResponse):
            return control.FoundResponse(store.find(question.id))
        return store.save(question.id, question.record)

    monkeypatch.setattr(records, "ask_supervisor", ask)
    return store


async def test_a_conversation_goes_on_in_the_next_engine():
    await Engine().post()
    answer = await Engine().post(request_id="b", input="again", previous_response_id="a")
    assert answer.said == ["Hello", "again"]


async def test_a_stream_is_saved_before_its_last_event():
    events = await Engine().post(stream=True)
    assert [await anext(events), await anext(events)] == ["created", "completed"]
    assert await Engine().status() == "completed"


async def test_the_oldest_go_and_the_engine_keeps_none_of_them():
    engine = Engine()
    for name in "abac":
        await engine.post(request_id=name, input="x" * 600)
    kept = [name for name in "abc" if await engine.retrieve_responses(name)]
    assert kept == ["a", "c"]


async def test_an_abandoned_response_starts_again_once_however_many_poll_it():
    first = Engine(clock=1)
    await first.post(background=True)
    assert (await first.status(), first.starts) == ("queued", 1)
    second = Engine(clock=2)
    assert await asyncio.gather(second.status(), second.status()) == ["queued"] * 2
    second.may_finish.set()
    await second.background_tasks["a"]
    finished = await second.retrieve_responses("a")
    assert (finished.status, finished.created_at, second.starts) == ("completed", 1, 1)
    assert await Engine().status() == "completed"


async def test_a_response_that_no_engine_finishes_fails():
    await Engine().post(background=True)
    statuses = [await Engine().status() for _ in range(MAX_RESTARTS + 2)]
    assert statuses == ["queued"] * MAX_RESTARTS + ["failed"] * 2


@pytest.mark.parametrize("fields", [{"stream": True}, {"tools": ["a browser"]}])
async def test_a_stream_or_one_with_the_servers_tools_does_not_start_again(fields):
    await Engine(tool_server="any").post(background=True, **fields)
    second = Engine()
    assert (await second.status(), second.starts) == ("failed", 0)


async def test_a_cancelled_response_stays_cancelled():
    first = Engine()
    await first.post(background=True)
    await first.cancel_responses("a")
    assert await Engine().status() == "cancelled"


async def test_a_response_that_cannot_be_saved_stays_in_its_engine(caplog):
    engine = Engine(clock=threading.Lock())  # which cannot be pickled
    await engine.post()
    assert await engine.status() == "completed"
    assert await Engine().retrieve_responses("a") is None
    assert "will end with this engine" in caplog.text
