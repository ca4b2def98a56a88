"""A tiny engine for the supervisor's and the gateway's tests. It starts in a fraction of a second.

It has a server and a worker process, and uses the real lifeline, agent and GMS. A test scripts
engine e2 by creating a file such as `e2.fail-promotion` in the directory `--script`.
"""

import argparse
import asyncio
import hashlib
import os
import subprocess
import sys
import threading
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from aiohttp import web

from llm_recover.engine import lifeline
from llm_recover.engine.agent import run_agent
from llm_recover.engine.canary import Canary
from llm_recover.engine.control import KvPlan, RankPlan, WeightsPlan
from llm_recover.engine.plugin import Endpoint, Service, Tls
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory.host import HOST, HostBackend
from llm_recover.memory.weights import WeightRegion

MODULE = "tests.support.scriptable_engine"
WEIGHT_BYTES = 4 << 20


def parse(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--uds")
    parser.add_argument("--certfile")
    parser.add_argument("--worker", action="store_true")
    return parser.parse_args(arguments)


class Plugin:
    def recognises(self, command):
        return MODULE in command

    def describe(self, command):
        args = parse(command[command.index(MODULE) + 1 :])
        endpoint = Endpoint("127.0.0.1", args.port, args.uds, args.certfile and Tls(args.certfile))
        return Service(endpoint, {}, frozenset(["/health"]), {"/sleep": "it would lose memory"})

    def environment(self, scratch):
        return {}


PLUGIN = Plugin()


class Engine:
    def __init__(self, line, script):
        self.line, self.script = line, script
        self.id = line.assignment.engine
        self.parked = self.failing = False
        self.counts = {"started": 0, "cancelled": 0}

    def scripted(self, behaviour):
        return any((self.script / f"{who}.{behaviour}").exists() for who in (self.id, "all"))

    async def while_scripted(self, behaviour):
        for _ in range(6000):
            if not self.scripted(behaviour):
                return
            await asyncio.sleep(0.01)

    def load(self):
        assignment = self.line.assignment
        attach = assignment.is_shadow and not assignment.reload_weights
        source = assignment.plans[0].weights.source if attach else f"load-by-{self.id}"
        key, socket = SetKey(HOST, source), assignment.gms_sockets[0]
        lease = Lease(Path(socket), key, Want.READ if attach else Want.EITHER, 0)
        self.plan = RankPlan(WeightsPlan(source, socket, key, lease.writable), KvPlan(0, 0))
        self.region = WeightRegion(HostBackend(), lease)
        if lease.writable:
            self.region.allocate(WEIGHT_BYTES)
            self.region.commit(b"")

    async def warm_up(self):
        await self.while_scripted("slow-start")

    async def score_canary(self):
        return Canary("float32", [-1.0, -2.5 if self.scripted("wrong-canary") else -2.0])

    async def plans(self):
        return [self.plan]

    async def park(self):
        self.parked = True

    async def promote(self, timeout):
        await self.while_scripted("slow-promotion")
        if self.scripted("fail-promotion"):
            raise MemoryError("scripted")
        self.parked = False
        return {"back_kv": 0.0}

    def check(self):
        if self.failing:
            raise RuntimeError("scripted death")

    async def ping(self):
        pass

    async def handle(self, request):
        assert not self.parked
        if request.path == "/counts":
            return web.json_response(self.counts)
        self.counts["started"] += 1
        try:
            return await getattr(self, request.path.split("/")[1], self.echo)(request)
        except asyncio.CancelledError:
            self.counts["cancelled"] += 1
            raise

    async def echo(self, request):
        body = await request.content.read()
        await self.while_scripted("slow-answer")
        if self.scripted("exit-on-request"):
            os._exit(1)
        self.failing = self.scripted("die-with-errors")
        if self.failing:
            return web.json_response({"error": "the engine is dead"}, status=500)
        answer = {
            "engine": self.id,
            "method": request.method,
            "target": request.raw_path,
            "headers": list(request.headers.items()),
            "sha256": hashlib.sha256(body).hexdigest(),
        }
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/elsewhere")]
        return web.json_response(
            answer, status=int(request.query.get("status", 200)), headers=headers
        )

    async def stream(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await self.while_scripted("slow-answer")
        self.failing = self.scripted("die-with-errors")
        if self.failing:
            await response.write(b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n')
            return response
        await response.write(f"data: {self.id}\n\n".encode())
        await self.while_scripted("slow-stream")
        await response.write(b"data: [DONE]\n\n")
        return response

    async def gzip(self, request):
        response = web.Response(text="squeezed " * 100)
        response.enable_compression(web.ContentCoding.gzip)
        return response

    async def websocket(self, request):
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(request)
        async for message in socket:
            send = socket.send_str if isinstance(message.data, str) else socket.send_bytes
            await send(message.data[::-1])
        return socket

    async def fatal(self, request):
        try:
            with self.line.failures_reported():
                raise ZeroDivisionError("scripted")
        except ZeroDivisionError:
            threading.Event().wait(60)  # an engine's own crash handling is slow


async def serve(engine):
    server = web.Server(engine.handle, handler_cancellation=True, auto_decompress=False)
    runner = web.ServerRunner(server)
    await runner.setup()
    await web.UnixSite(runner, engine.line.assignment.http_socket).start()
    await run_agent(engine, engine.line)


def main():
    args = parse(sys.argv[1:])
    if args.worker:
        lifeline.join("worker")
        print(flush=True)
        threading.Event().wait(600)
        return
    engine = Engine(lifeline.join("server"), args.script)
    if engine.scripted("fail-start"):
        print("scripted: no such model")
        sys.exit(7)
    engine.load()
    memory = SharedMemory(create=True, size=1)
    (args.script / f"{engine.id}.shm").write_text(memory.name)
    worker = subprocess.Popen(
        [sys.executable, "-m", MODULE, "--worker"],
        stdout=subprocess.PIPE,
        start_new_session=engine.scripted("own-session"),
    )
    worker.stdout.readline()
    asyncio.run(serve(engine))


if __name__ == "__main__":
    main()
