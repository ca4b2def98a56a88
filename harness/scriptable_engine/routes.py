"""The engine's HTTP routes. Any other path echoes the request."""

import asyncio
import hashlib
import os
import random
import threading

import aiohttp
from aiohttp import web

from harness.scriptable_engine import completions
from harness.scriptable_engine.stream import running, stream_tokens
from llm_recover.engine import progress


async def handle(engine, request):
    assert not engine.parked
    if request.path.startswith("/root/"):  # for --root-path
        request = request.clone(rel_url=request.raw_path.removeprefix("/root"))
    has_key = request.headers.get("Authorization") in ("Bearer one", "Bearer two")
    if not has_key and request.path.startswith("/v1/") and engine.scripted("needs-key"):
        return web.Response(status=401)
    if (
        engine.scripted("checks-key")
        and request.headers.get("Authorization") != f"Bearer {engine.key}"
    ):
        return web.Response(status=401)
    if request.path == "/counts":
        return web.json_response(engine.counts)
    if request.path == "/v1/models":
        return completions.models()
    if request.path == "/recover/live":  # which only a gateway has
        return web.Response(status=404)
    if request.path == "/metrics":
        return await metrics(engine, request)
    engine.counts["started"] += 1
    try:
        if request.method == "POST" and request.path.startswith("/v1/"):
            return await stream_tokens(engine, request)
        route = _BY_FIRST_SEGMENT.get(request.path.split("/")[1], echo)
        return await route(engine, request)
    except asyncio.CancelledError:
        engine.counts["cancelled"] += 1
        raise


async def metrics(engine, request):
    await engine.while_scripted("slow-metrics")
    is_denied = engine.scripted("guarded-metrics") and "Authorization" not in request.headers
    status = int(request.query.get("denial", 401)) if is_denied else 200
    text = "# HELP scripted 1\n# TYPE scripted gauge\nscripted 1"
    if engine.scripted("counter"):
        text += f"\n# TYPE started_total counter\nstarted_total {engine.counts['started']}"
    return web.Response(status=status, text=text)


async def abort(engine, request):
    is_known = request.query["rid"] in running
    if is_known:
        running[request.query["rid"]] = True
    return web.json_response(is_known)


async def chatter(engine, request):
    for number in range(2000):
        print(number, "x" * 1000)
    return web.Response()


async def echo(engine, request):
    body = await request.content.read()
    await engine.while_scripted("slow-answer")
    if engine.scripted("exit-on-request"):
        os._exit(1)
    engine.failing = engine.scripted("die-with-errors")
    if engine.failing:
        return web.json_response({"error": "the engine is dead"}, status=500)
    answer = {
        "engine": engine.id,
        "method": request.method,
        "target": request.raw_path,
        "headers": list(request.headers.items()),
        "sha256": hashlib.sha256(body).hexdigest(),
    }
    headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/elsewhere")]
    return web.json_response(answer, status=int(request.query.get("status", 200)), headers=headers)


async def stream(engine, request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await engine.while_scripted("slow-answer")
    engine.failing = engine.scripted("die-with-errors")
    if engine.failing:
        await response.write(b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n')
        return response
    await response.write(f"data: {engine.id}\n\n".encode())
    await engine.while_scripted("slow-stream")
    await response.write(b"data: [DONE]\n\n")
    return response


async def generate(engine, request):
    """Works for `seconds`, and answers with a digest of the weights and the request."""
    body = await request.read()
    engine.running += 1
    try:
        for _ in range(round(float(request.query.get("seconds", 0)) / 0.01)):
            await engine.while_scripted("livelock")
            await asyncio.sleep(0.01)
            progress.count_step()
    finally:
        engine.running -= 1
    return web.Response(text=hashlib.sha256(engine.ranks[0].read(4096) + body).hexdigest())


async def deadlock(engine, request):
    if engine.scripted("deadlock"):
        threading.Event().wait(60)
    return web.Response(text=engine.id)


async def identity(engine, request):
    print(f"{engine.id} writes a line")
    return web.json_response({"engine": engine.id, "random": random.random()})


async def lineage(engine, request):
    """Of the server, and of two children that it spawned."""
    return web.json_response(engine.lineage)


async def kernel(engine, request):
    code, log = engine.kernel
    print("the kernel has run", file=log, flush=True)
    return web.Response(body=code[:])


async def fetch(engine, request):
    async with aiohttp.request("GET", request.query["url"]) as answer:
        return web.Response(text=await answer.text())


async def adapters(engine, request):
    return web.json_response(await engine.adapter_host.change(**request.query))


async def inputs(engine, request):
    """What it read at its start, and a file that it reads only now."""
    texts = dict(engine.texts)
    if late := request.query.get("late"):
        texts["late"] = (engine.model / late).read_text()
    return web.json_response(texts)


async def change_setting(engine, request):
    return web.json_response(engine.settings.change(**request.query))


async def choke(engine, request):
    """As an engine does whose exception quotes a request."""
    with engine.line.failures_reported():
        raise KeyError(f"{await request.text()}\n{request.headers.get('Authorization')}")


async def gzip(engine, request):
    response = web.Response(text="squeezed " * 100)
    response.enable_compression(web.ContentCoding.gzip)
    return response


async def websocket(engine, request):
    socket = web.WebSocketResponse(protocols=["realtime"])
    await socket.prepare(request)
    async for message in socket:
        send = socket.send_str if isinstance(message.data, str) else socket.send_bytes
        await send(message.data[::-1])
    return socket


async def fatal(engine, request):
    try:
        engine.raise_on_signal()
    except ZeroDivisionError:
        threading.Event().wait(60)  # an engine's own crash handling is slow


_BY_FIRST_SEGMENT = {
    "abort": abort,
    "adapters": adapters,
    "set": change_setting,
    "chatter": chatter,
    "choke": choke,
    "deadlock": deadlock,
    "fatal": fatal,
    "fetch": fetch,
    "generate": generate,
    "gzip": gzip,
    "identity": identity,
    "inputs": inputs,
    "kernel": kernel,
    "lineage": lineage,
    "metrics": metrics,
    "stream": stream,
    "websocket": websocket,
}
