"""A sampled stream for the scriptable engine, kept by the real journal."""

import asyncio
import hashlib
import json
import os
import random

from aiohttp import web

from harness.scriptable_engine.completions import complete
from llm_recover.resume.events import Splicer
from llm_recover.resume.frames import JOURNAL_HEADER, frame
from llm_recover.resume.journal import Journal


def chain(tokens):
    return hashlib.sha256(bytes(tokens)).hexdigest()[:8]


def is_one_answer(events):
    """Each event must follow from all the tokens before it."""
    tokens = [event["token"] for event in events]
    chains = [chain(tokens[: count + 1]) for count in range(len(tokens))]
    return [e["chain"] for e in events] == chains and len({e["id"] for e in events}) == 1


async def stream_tokens(engine, request):
    """The body may name tokens before which to `wait_at` for the script, or to `exit_at`."""
    data = await request.read()
    size = int(request.headers.get(JOURNAL_HEADER, 0))
    journal = Journal(data[:size])
    body = json.loads(data[size:])
    if "prompt" in body:
        return await complete(engine, request, body, data[:size])
    for status in (400, 429):
        if size and engine.scripted(f"resume-{status}"):
            return web.Response(status=status, text="scripted")
    track = journal.open_track(int)
    splicer = Splicer(journal)
    tokens = []
    if body.get("unresumable"):
        journal.give_up("scripted")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", JOURNAL_HEADER: ""})
    identity = {"id": os.urandom(4).hex(), "padding": "x" * body.get("padding", 0)}
    for number in range(body["tokens"]):
        if number < len(track.past):
            tokens.append(track.past[number])
        else:
            if number in body.get("wait_at", []):
                await engine.while_scripted(f"wait-at-{number}")
            await asyncio.sleep(body.get("seconds", 0))
            if number == body.get("exit_at"):
                os._exit(1)
            tokens.append(random.randrange(256))
            track.add(tokens[-1], is_last=False)
        event = identity | {"sequence_number": number, "token": tokens[-1], "chain": chain(tokens)}
        engine.failing = number > 0 and engine.scripted("die-with-errors")
        if engine.failing:
            event = {"error": "the engine is dead"}
        if events := splicer.feed(f"data: {json.dumps(event)}\n\n".encode(), is_last=False):
            await response.prepare(request)
            await response.write(frame(journal.take_news(), events, journal.resumable))
            engine.counts["events"] += 1
    return response
