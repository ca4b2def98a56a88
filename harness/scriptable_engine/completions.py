"""Greedy completions for the scriptable engine, with and without a supervisor, for `drill`."""

import asyncio
import json
import random

from aiohttp import web

from llm_recover.resume.events import Splicer
from llm_recover.resume.frames import JOURNAL_HEADER, STREAM, frame
from llm_recover.resume.journal import Journal

CONTEXT = 64  # in characters, each of which is a token
_TIE_AT = 15


def _choose(engine, prompt, number):
    """A token and the log-probabilities of it and its rival, under the engine's script."""
    chance = random.Random(f"{prompt} {number}")
    token, rival = (f" {word}" for word in chance.sample(range(1000), 2))
    score = -chance.random()
    if engine.scripted("wrong-weight"):
        score -= 0.1
    best = {token: score, rival: score - (1e-4 if number == _TIE_AT else 1)}
    if engine.scripted("other-rounding") and number >= _TIE_AT:
        token = rival  # and from there on, it is another answer
    return token, best


def _event(engine, body, number):
    token, best = _choose(engine, body["prompt"], number)
    scores = {"tokens": [token], "token_logprobs": [best[token]], "top_logprobs": [best]}
    choice = {"index": 0, "text": token, "logprobs": scores if "logprobs" in body else None}
    choice["finish_reason"] = "length" if number + 1 == body["max_tokens"] else None
    return {"choices": [choice]}


async def complete(engine, request, body, past):
    if len(body["prompt"]) + body["max_tokens"] > CONTEXT:
        return web.Response(status=400, text="longer than the context")
    if "logprobs" in body and engine.scripted("no-logprobs"):
        return web.Response(status=400, text="no log-probabilities")
    journal = Journal(past)
    framed = JOURNAL_HEADER in request.headers
    track = journal.open_track(str)
    splicer = Splicer(journal)
    if engine.scripted("unresumable"):
        journal.give_up("scripted")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    if framed:
        response.headers[JOURNAL_HEADER] = STREAM
    for number in range(body["max_tokens"] + 1):
        if number < len(track.past):
            data = track.past[number]
        else:
            await asyncio.sleep(0.01)
            is_over = number == body["max_tokens"]
            data = "[DONE]" if is_over else json.dumps(_event(engine, body, number))
            track.add(data, is_last=False)
        if events := splicer.feed(f"data: {data}\n\n".encode(), is_last=False):
            await response.prepare(request)
            news = journal.take_news()
            await response.write(frame(news, events, journal.resumable) if framed else events)
    return response


def models():
    return web.json_response({"data": [{"id": "scripted", "max_model_len": CONTEXT}]})
