"""A sampled answer for the scriptable engine, kept by the real journal.

The request's body has the number of `tokens`, and may have:

    seconds       for each token
    stream        false for one answer at the end
    model         as --served-model-name has it
    templated     each event shows the engine's template
    rid           a name, for `/abort`
    wait_at       tokens before which to wait for the script
    exit_at, raise_at, hang_at    the token before which it harms the engine
    named         the exception names the request
    if_resumed    it harms only an engine that resumes it
"""

import asyncio
import hashlib
import json
import os
import random
import threading

import msgspec
from aiohttp import web

from harness.scriptable_engine.completions import complete
from llm_recover.contract.control import NamesRequest
from llm_recover.engine import progress
from llm_recover.resume import frames
from llm_recover.resume.events import Splicer
from llm_recover.resume.frames import JOURNAL_HEADER, TICKET_HEADER, WholeAnswer, frame
from llm_recover.resume.journal import Journal

running = {}  # by rid: whether it has been aborted


def chain(tokens):
    return hashlib.sha256(bytes(tokens)).hexdigest()[:8]


def is_one_answer(events):
    """Each event must follow from all the tokens before it."""
    tokens = [event["token"] for event in events]
    chains = [chain(tokens[: count + 1]) for count in range(len(tokens))]
    return [e["chain"] for e in events] == chains and len({e["id"] for e in events}) == 1


async def stream_tokens(engine, request):
    data = await request.read()
    size = int(request.headers.get(JOURNAL_HEADER, 0))
    body = json.loads(data[size:])
    if "prompt" in body:
        return await complete(engine, request, body, data[:size])
    if body.get("model", engine.name) != engine.name:
        return web.Response(status=404, text="no such model")
    for status in (400, 409, 429):
        if size and engine.scripted(f"resume-{status}"):
            headers = {JOURNAL_HEADER: frames.REFUSED} if status == 409 else {}
            return web.Response(status=status, text="scripted", headers=headers)
    generation = Generation(engine, body, Journal(data[:size]))
    if ticket := request.headers.get(TICKET_HEADER):
        engine.line.send(NamesRequest(int(ticket), generation.name))
    engine.running += 1
    running[generation.name] = False
    try:
        answer = _as_stream if body.get("stream", True) else _as_whole
        return await answer(request, generation)
    finally:
        engine.running -= 1
        running.pop(generation.name, None)


class Generation:
    def __init__(self, engine, body, journal):
        self.engine = engine
        self.body = body
        self.journal = journal
        self.name = body.get("rid") or os.urandom(8).hex()
        self.track = journal.open_track(int)
        self.tokens = []
        if body.get("unresumable"):
            journal.give_up("scripted")

    async def events(self):
        identity = {"id": os.urandom(4).hex(), "padding": "x" * self.body.get("padding", 0)}
        if self.engine.name:
            identity["model"] = self.engine.name
        for number in range(self.body["tokens"]):
            if number < len(self.track.past):
                self.tokens.append(self.track.past[number])
            else:
                await self._compute(number)
                if running.get(self.name):
                    return
                self.tokens.append(random.randrange(256))
                self.track.add(self.tokens[-1], is_last=False)
            token = {"token": self.tokens[-1], "chain": chain(self.tokens)}
            if self.body.get("templated"):
                token["template"] = self.engine.texts["template"]
            yield identity | {"sequence_number": number} | token

    async def _compute(self, number):
        if number in self.body.get("wait_at", []):
            await self.engine.while_scripted(f"wait-at-{number}")
        await asyncio.sleep(self.body.get("seconds", 0))
        await self.engine.other_parts.step()
        progress.count_step()
        if self.body.get("if_resumed") and not self.journal.is_resumed:
            return
        if number == self.body.get("exit_at"):
            os._exit(1)
        if number == self.body.get("hang_at"):
            threading.Event().wait(600)
        if number == self.body.get("raise_at"):
            try:
                with self.engine.line.failures_reported():
                    raise IndexError(self.name if self.body.get("named") else "scripted")
            except IndexError:
                threading.Event().wait(600)  # an engine's own crash handling is slow


def _repeat_at(request, generation):
    """The event at which this attempt asks to be sent again."""
    places = generation.body.get("repeat_at", [])
    attempt = int(request.headers.get(frames.REPEAT_HEADER, 0))
    return places[attempt] if attempt < len(places) else None


async def _as_stream(request, generation):
    engine = generation.engine
    journal = generation.journal
    splicer = Splicer(journal)
    headers = {"Content-Type": "text/event-stream", JOURNAL_HEADER: frames.STREAM}
    response = web.StreamResponse(headers=headers)
    async for event in generation.events():
        if event["sequence_number"] == _repeat_at(request, generation):
            await response.prepare(request)
            await response.write(frames.REPEAT_FRAME)
            break
        engine.failing = event["sequence_number"] > 0 and engine.scripted("die-with-errors")
        if engine.failing:
            event = {"error": "the engine is dead"}
        if events := splicer.feed(f"data: {json.dumps(event)}\n\n".encode(), is_last=False):
            await response.prepare(request)
            await response.write(frame(journal.take_news(), events, journal.resumable))
            engine.counts["events"] += 1
    return response


async def _as_whole(request, generation):
    journal = generation.journal
    response = web.StreamResponse(headers={JOURNAL_HEADER: frames.WHOLE})
    await response.prepare(request)
    events = []
    async for event in generation.events():
        events.append(event)
        await response.write(frame(journal.take_news(), b"", journal.resumable))
        generation.engine.counts["events"] += 1
    body = json.dumps({"events": events, "replayed": len(generation.track.past)}).encode()
    whole = WholeAnswer(200, [(b"content-type", b"application/json")], body)
    await response.write(frame(b"", msgspec.msgpack.encode(whole), True))
    return response
