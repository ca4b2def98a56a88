"""What an application sees behind our middleware, and what it sees in a stock uvicorn."""

import asyncio
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import msgspec
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from llm_recover.contract.control import NamesRequest
from llm_recover.contract.http import CLIENT_HEADER, describe_client
from llm_recover.engine import lifeline
from llm_recover.engine.server import tickets
from llm_recover.engine.server.asgi import AgentMiddleware
from llm_recover.resume.frames import JOURNAL_HEADER, TICKET_HEADER, FrameReader, WholeAnswer
from llm_recover.resume.journal import current_journal

FORWARDED = [
    {},
    {"X-Forwarded-For": "192.0.2.7", "X-Forwarded-Proto": "https"},
    {"X-Forwarded-For": "192.0.2.7, 198.51.100.1"},
    {"X-Forwarded-Proto": "gopher"},
]


class WithoutAgent(AgentMiddleware):
    def _start_agent(self, application):
        pass


async def describe(request):
    tickets.name_request("first")
    tickets.name_request("second")
    seen = {"host": request.client.host, "scheme": request.scope["scheme"]}
    return JSONResponse(seen | {"headers": sorted(request.headers)})


@asynccontextmanager
async def serving(route, socket_path=None, **options):
    """Ours, on that socket, or else a stock one on loopback."""
    app = Starlette(routes=[Route("/", route, methods=["POST"])], **options)
    if socket_path:
        app.add_middleware(WithoutAgent, make_engine=None)
        listener = socket.create_server(str(socket_path), family=socket.AF_UNIX)
        headers = {CLIENT_HEADER: describe_client(False, ("127.0.0.1", 1234))}
        transport = httpx.AsyncHTTPTransport(uds=str(socket_path))
        client = httpx.AsyncClient(transport=transport, base_url="http://engine", headers=headers)
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = httpx.AsyncClient(base_url=url, trust_env=False)
    client.timeout = 60
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    running = asyncio.create_task(server.serve([listener]))
    try:
        async with client:
            yield client
    finally:
        server.should_exit = True
        await running


@pytest.mark.parametrize("trusted", [None, "*", "127.0.0.1,198.51.100.1", "203.0.113.9"])
async def test_forwarded_headers_mean_what_they_do_to_stock(tmp_path, monkeypatch, trusted):
    monkeypatch.delenv("FORWARDED_ALLOW_IPS", raising=False)
    if trusted:
        monkeypatch.setenv("FORWARDED_ALLOW_IPS", trusted)
    async with serving(describe) as stock:
        expected = [(await stock.post("/", headers=headers)).json() for headers in FORWARDED]
    async with serving(describe, tmp_path / "s") as ours:
        found = [(await ours.post("/", headers=headers)).json() for headers in FORWARDED]
    assert found == expected
    assert (expected[1]["host"] == "192.0.2.7") == (trusted != "203.0.113.9")


async def test_only_a_request_with_a_ticket_is_named_to_the_supervisor(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(lifeline, "join", lambda _: SimpleNamespace(send=told.append))
    async with serving(describe, tmp_path / "s") as ours:
        with_ticket = await ours.post("/", headers={TICKET_HEADER: "7"})
        assert with_ticket.json() == (await ours.post("/")).json()
    assert told == [NamesRequest(7, "first"), NamesRequest(7, "second")]


async def test_the_applications_own_500_follows_the_frames(tmp_path):
    head_has_come = asyncio.Event()

    async def fail(request):
        current_journal.get().open_track(int, is_streamed=False).add(1)
        await head_has_come.wait()
        raise RuntimeError

    handlers = {Exception: lambda *_: JSONResponse("its own words", 500)}
    async with (
        serving(fail, tmp_path / "s", exception_handlers=handlers) as ours,
        ours.stream("POST", "/", headers={JOURNAL_HEADER: "0"}) as response,
    ):
        head_has_come.set()
        _, last = FrameReader().feed(await response.aread())
    answer = msgspec.msgpack.decode(last, type=WholeAnswer)
    assert (answer.status, answer.body) == (500, b'"its own words"')


async def test_the_application_hears_of_a_disconnect_after_the_frames_have_begun(tmp_path):
    heard = asyncio.get_running_loop().create_future()

    async def wait(request):
        await request.body()
        current_journal.get().open_track(int, is_streamed=False).add(1)
        heard.set_result(await request.receive())
        return JSONResponse(None)

    async with serving(wait, tmp_path / "s") as ours:
        async with ours.stream("POST", "/", headers={JOURNAL_HEADER: "0"}):
            assert not heard.done()
        assert await asyncio.wait_for(heard, 60) == {"type": "http.disconnect"}
