"""The frames of an answer that is not streamed, around a server that the test steps through."""

import asyncio
from contextlib import suppress

import msgspec
import pytest

from llm_recover.resume import whole
from llm_recover.resume.events import DivergedError
from llm_recover.resume.frames import (
    JOURNAL_HEADER,
    REFUSED,
    STREAM,
    WHOLE,
    FrameReader,
    WholeAnswer,
)
from llm_recover.resume.journal import Journal, current_journal
from llm_recover.resume.middleware import call_with_journal
from llm_recover.resume.prompt import Prompt, pack

PROMPT = Prompt(pack([1, 2]))
HEADERS = [(b"content-type", b"application/json"), (b"x-own", b"1"), (b"x-own", b"2")]


@pytest.fixture(autouse=True)
def flush_at_once(monkeypatch):
    monkeypatch.setattr(whole, "FLUSH_SECONDS", 0)


class Call:
    """One request. The test plays the application, with its `journal` and `send`."""

    async def start(self, past=b""):
        self.sent = asyncio.Queue()
        self.reader = FrameReader()
        self._end = asyncio.get_running_loop().create_future()
        entered = asyncio.Event()

        async def app(scope, receive, send):
            self.journal, self.send = current_journal.get(), send
            entered.set()
            await self._end

        async def receive():
            return {"type": "http.request", "body": past}

        scope = {"headers": [(JOURNAL_HEADER.encode(), b"%d" % len(past))]}
        self._task = asyncio.create_task(call_with_journal(app, scope, receive, self.sent.put))
        await entered.wait()
        return self

    async def answer(self, status=200):
        await self.send({"type": "http.response.start", "status": status, "headers": HEADERS})
        await self.send({"type": "http.response.body", "body": b"[1,", "more_body": True})
        await self.send({"type": "http.response.body", "body": b"2]"})

    async def end(self):
        self._end.set_result(None)
        await self._task

    async def head(self):
        head = await asyncio.wait_for(self.sent.get(), 20)
        return head["status"], dict(head["headers"]).get(JOURNAL_HEADER.encode(), b"").decode()

    async def frame(self):
        return self.reader.feed((await asyncio.wait_for(self.sent.get(), 20))["body"])


async def one_step_in():
    call = await Call().start()
    track = call.journal.open_track(int, is_streamed=False)
    track.begin(PROMPT)
    track.add(7)
    assert await call.head() == (200, WHOLE)
    journal, events = await call.frame()
    assert events == b""
    return call, journal


def two_tracks():
    journal = Journal(b"")
    for _ in range(2):
        journal.open_track(int, is_streamed=False).begin(PROMPT)
    return journal.take_news()


async def let_tasks_run():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize("status", [200, 500])
async def test_the_journal_goes_ahead_and_the_real_head_comes_last(status):
    call, journal = await one_step_in()
    assert Journal(journal).open_track(int).past == [7]
    await call.answer(status)
    _, last = await call.frame()
    assert msgspec.msgpack.decode(last, type=WholeAnswer) == WholeAnswer(status, HEADERS, b"[1,2]")
    await call.end()
    await let_tasks_run()
    assert call.sent.empty()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_an_answer_that_is_over_before_the_first_flush_is_plain():
    call = await Call().start()
    call.journal.open_track(int, is_streamed=False).add(7)
    await call.answer(201)
    await call.end()
    assert await call.head() == (201, "")
    assert call.sent.qsize() == 2


async def test_an_application_that_ends_without_an_answer_gives_500():
    call, _ = await one_step_in()
    await call.end()
    assert msgspec.msgpack.decode((await call.frame())[1], type=WholeAnswer).status == 500


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_repeat_is_asked_for_in_place_of_the_applications_error(has_begun):
    call = (await one_step_in())[0] if has_begun else await Call().start()
    with pytest.raises(ValueError, match="sent again"):
        call.journal.ask_for_repeat()
    with pytest.raises(DivergedError):
        await call.answer(400)
    await call.end()
    if not has_begun:
        assert await call.head() == (200, STREAM)
    assert await call.frame() == (b"", b"")
    assert (call.reader.wants_repeat, call.reader.resumable, call.sent.empty()) == (True,) * 3


async def test_the_gateway_hears_at_once_when_the_journal_is_given_up():
    call, _ = await one_step_in()
    call.journal.give_up("a test")
    await call.frame()
    assert not call.reader.resumable
    await call.end()


async def test_a_resumed_request_gets_a_frame_once_all_its_generations_are_in():
    call = await Call().start(two_tracks())
    first = call.journal.open_track(int, is_streamed=False)
    first.begin(PROMPT)
    first.add(7)
    await let_tasks_run()
    assert call.sent.empty()
    call.journal.open_track(int, is_streamed=False).begin(PROMPT)
    assert await call.head() == (200, WHOLE)
    await call.frame()
    await call.end()


@pytest.mark.parametrize("is_found_by_the_plugin", [False, True])
async def test_a_changed_prompt_is_refused_before_any_frame(is_found_by_the_plugin):
    call = await Call().start(two_tracks())
    call.journal.open_track(int, is_streamed=False).begin(PROMPT)
    second = call.journal.open_track(int, is_streamed=False)
    with suppress(ValueError):
        second.begin(PROMPT if is_found_by_the_plugin else Prompt(b"", adapter="another"))
        call.journal.end("a test")
    await let_tasks_run()
    with pytest.raises(Exception, match="has been refused"):
        await call.answer(400)
    assert await call.head() == (409, REFUSED)
    await call.end()


def test_the_first_engines_name_for_a_generation_holds():
    past = b""
    for name in ("first", "second", "third"):
        journal = Journal(past)
        names = [journal.open_track(int).first_name(f"{name} {index}") for index in range(2)]
        assert names == ["first 0", "first 1"]
        past += journal.take_news()
