"""A tiny engine for the supervisor's and the gateway's tests. It starts in a fraction of a second.

It has a server and a worker process, and uses the real lifeline, agent and GMS. A test scripts
engine e2 by creating a file such as `e2.fail-promotion` in the directory `--script`.
"""

import argparse
import asyncio
import ctypes
import hashlib
import multiprocessing
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from harness.scriptable_engine import completions
from harness.scriptable_engine.adapters import ScriptedAdapters
from harness.scriptable_engine.settings import ScriptedSettings
from harness.scriptable_engine.stream import stream_tokens
from llm_recover.archive.weights import save
from llm_recover.contract import operations
from llm_recover.contract.canary import Canary
from llm_recover.contract.control import RunsLoader
from llm_recover.contract.pins import Hub
from llm_recover.contract.plans import KvPlan, RankPlan, WeightsPlan
from llm_recover.contract.plugin import Endpoint, Service, Tls
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline, progress
from llm_recover.engine.rank.devices import claim_device
from llm_recover.engine.server import inputs
from llm_recover.engine.server.agent import Agent
from llm_recover.engine.supervision import is_supervised
from llm_recover.gms.client import Lease
from llm_recover.gms.fingerprint import files_identity
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.host import HOST
from llm_recover.memory.weights import WeightRegion

MODULE = "harness.scriptable_engine"
WEIGHT_BYTES = 4 << 20
WEIGHTS = random.Random(0).randbytes(WEIGHT_BYTES)


def parse(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--model", help="a folder or a repository, with a template.txt")
    parser.add_argument("--config")
    parser.add_argument("--api-key")
    parser.add_argument("--uds")
    parser.add_argument("--certfile")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--worker", action="store_true")
    return parser.parse_args(arguments)


class Plugin:
    def recognises(self, command):
        return MODULE in command

    def check_installation(self):
        return None

    def describe(self, command):
        args = parse(command[command.index(MODULE) + 1 :])
        endpoint = Endpoint(args.host, args.port, args.uds, args.certfile and Tls(args.certfile))
        refused = {"/sleep": "it would lose memory"}
        shaping = [f"--gpus={args.gpus}", f"--model={args.model}", f"--api-key={args.api_key}"]
        return Service(
            endpoint,
            {},
            frozenset(["/health"]),
            refused,
            shaping,
            config_file=args.config,
            may_guard_metrics=any(args.script.glob("*.guarded-metrics")),
        )

    def environment(self, scratch, own_network):
        return {}


PLUGIN = Plugin()


class Rank:
    """Its weights, which a test can damage. The canary sees only their first byte."""

    def __init__(self, engine, number, device, model):
        self.engine = engine
        self.number = number
        self.line = line = engine.line
        assignment = line.assignment
        if assignment.is_shadow and not assignment.reload_weights:
            weights, want = assignment.plans[number].weights, Want.READ
        else:
            source, want = f"load-by-{assignment.engine}", Want.EITHER
            files = {str(model): files_identity([model])} if model.exists() else {}
            socket = assignment.gms_sockets[0]
            weights = WeightsPlan(source, socket, SetKey(device, source), True, "scripted", files)
        lease = Lease(Path(weights.gms_socket), weights.key, want, 0)
        self.plan = msgspec.structs.replace(weights, read_from_disk=lease.writable)
        self.region = WeightRegion(open_backend(device), lease)
        if lease.writable:
            self.region.free(self.region.allocate(1))  # as in a real load, the ids have a gap
            source = ctypes.cast(ctypes.c_char_p(WEIGHTS), ctypes.c_void_p).value
            self.region.backend.copy(
                self.region.allocate(WEIGHT_BYTES).address, source, WEIGHT_BYTES
            )
            self.region.commit(b"a manifest")
        line.before_suspend.append(self.region.detach)
        line.after_resume.append(self.reattach)
        line.hold_rank(Place(tp=number), self)

    def checksum(self):
        return hashlib.sha256(self.read()).hexdigest()

    def save(self, path, compress):
        asyncio.run(self.engine.while_scripted("slow-save"))
        return save(self.region, path, compress)

    def reattach(self):
        self.plan = self.line.assignment.plans[self.number].weights
        self.region.attach(Lease(Path(self.plan.gms_socket), self.plan.key, Want.READ, 0))

    def read(self, size=WEIGHT_BYTES):
        (slab,), buffer = self.region.slabs.values(), ctypes.create_string_buffer(size)
        self.region.backend.copy(ctypes.addressof(buffer), slab.address, size)
        self.region.backend.synchronize()
        return buffer.raw


class Engine:
    def __init__(self, line, script):
        self.line, self.script = line, script
        self.parked = self.failing = False
        self.counts = {"started": 0, "cancelled": 0, "events": 0}
        self.running = self.scorings = 0
        self.noise = random.Random(self.id)
        self.adapter_host = ScriptedAdapters()
        self.settings = ScriptedSettings(self)
        self.texts = {}

    @property
    def id(self):
        return self.line.assignment.engine if self.line else "stock"

    def scripted(self, behaviour):
        return any((self.script / f"{who}.{behaviour}").exists() for who in (self.id, "all"))

    async def while_scripted(self, behaviour):
        for _ in range(6000):
            if not self.scripted(behaviour):
                return
            await asyncio.sleep(0.01)

    def read_inputs(self, args):
        if args.config:
            self.texts["config"] = Path(args.config).read_text()
        if args.model:
            model = inputs.pin(args.model, "model", Hub())
            self.model = Path(model.path)
            if not self.model.exists():
                from huggingface_hub import snapshot_download

                self.model = Path(snapshot_download(model.path, revision=model.revision))
            self.texts["template"] = (self.model / "template.txt").read_text()

    def describe_inputs(self):
        return self.texts | {"tokenizer": self.scripted("other-tokenizer")}

    def load(self, gpus):
        devices = [HOST]
        if gpus:
            from llm_recover.memory.cuda import visible_gpus

            devices = visible_gpus()[:gpus]
        for device in devices:
            claim_device(self.line, device)
        asyncio.run(self.while_scripted("slow-load"))
        model = self.script / "model.bin"
        self.ranks = [Rank(self, n, device, model) for n, device in enumerate(devices)]

    async def warm_up(self):
        await self.while_scripted("slow-start")
        if self.scripted("no-rebuild") or self.line.assignment.run_loader:
            self.line.send(RunsLoader("scripted"))
        elif self.scripted("needs-loader"):
            raise AttributeError("scripted: the rebuilt model lacks a scale")
        if self.scripted("no-memory"):
            raise RuntimeError("scripted: CUDA out of memory")

    async def score_canary(self):
        first_bytes = [-rank.read(1)[0] for rank in self.ranks]
        score = -2.5 if self.scripted("wrong-canary") else -2.0
        if self.scripted("noisy"):  # far beyond what float32 allows, and not alike in two engines
            score += self.noise.uniform(-0.05, 0.05)
        if self.scripted("one-outlier") and not self.scorings:
            score -= 1
        self.scorings += 1
        print(f"scoring {self.scorings}")
        return Canary("float32", [*first_bytes, score])

    async def plans(self):
        return [RankPlan(rank.plan, KvPlan(0, 0)) for rank in self.ranks]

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
        await self.while_scripted("stuck-scheduler")
        return bool(self.running)

    async def release(self):
        await self.while_scripted("slow-release")

    async def enter_warm_up(self):
        await self.while_scripted("slow-resume")
        self.parked = False

    async def handle(self, request):
        assert not self.parked
        if request.path == "/counts":
            return web.json_response(self.counts)
        if request.path == "/v1/models":
            return completions.models()
        if request.path == "/recover/live":  # which only a gateway has
            return web.Response(status=404)
        if request.path == "/metrics":
            return await self.metrics(request)
        self.counts["started"] += 1
        try:
            if request.method == "POST" and request.path.startswith("/v1/"):
                return await stream_tokens(self, request)
            return await getattr(self, request.path.split("/")[1], self.echo)(request)
        except asyncio.CancelledError:
            self.counts["cancelled"] += 1
            raise

    async def metrics(self, request):
        await self.while_scripted("slow-metrics")
        is_denied = self.scripted("guarded-metrics") and "Authorization" not in request.headers
        status = int(request.query.get("denial", 401)) if is_denied else 200
        return web.Response(
            status=status, text="# HELP scripted 1\n# TYPE scripted gauge\nscripted 1"
        )

    async def chatter(self, request):
        for number in range(2000):
            print(number, "x" * 1000)
        return web.Response()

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

    async def generate(self, request):
        """Works for `seconds`, and answers with a digest of the weights and the request."""
        body = await request.read()
        self.running += 1
        try:
            for _ in range(round(float(request.query.get("seconds", 0)) / 0.01)):
                await self.while_scripted("livelock")
                await asyncio.sleep(0.01)
                progress.count_step()
        finally:
            self.running -= 1
        return web.Response(text=hashlib.sha256(self.ranks[0].read(4096) + body).hexdigest())

    async def deadlock(self, request):
        if self.scripted("deadlock"):
            threading.Event().wait(60)
        return web.Response(text=self.id)

    async def identity(self, request):
        print(f"{self.id} writes a line")
        return web.json_response({"engine": self.id, "random": random.random()})

    async def fetch(self, request):
        async with aiohttp.request("GET", request.query["url"]) as answer:
            return web.Response(text=await answer.text())

    async def adapters(self, request):
        return web.json_response(await self.adapter_host.change(**request.query))

    async def inputs(self, request):
        """What it read at its start, and a file that it reads only now."""
        late = request.query.get("late")
        return web.json_response(
            self.texts | ({"late": (self.model / late).read_text()} if late else {})
        )

    async def set(self, request):
        return web.json_response(self.settings.change(**request.query))

    async def choke(self, request):
        """As an engine does whose exception quotes a request."""
        with self.line.failures_reported():
            raise KeyError(f"{await request.text()}\n{request.headers.get('Authorization')}")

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

    def raise_on_signal(self):
        with self.line.failures_reported():
            raise ZeroDivisionError("scripted")

    async def fatal(self, request):
        try:
            self.raise_on_signal()
        except ZeroDivisionError:
            threading.Event().wait(60)  # an engine's own crash handling is slow


async def serve(engine):
    server = web.Server(engine.handle, handler_cancellation=True, auto_decompress=False)
    runner = web.ServerRunner(server)
    await runner.setup()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, engine.raise_on_signal)
    await web.UnixSite(runner, engine.line.assignment.http_socket).start()
    engine.line.offer_on_loop(operations.Replay, engine.settings.replay)
    await Agent(engine, engine.line).start()
    await asyncio.Event().wait()


async def serve_stock(args):
    engine, context = Engine(None, args.script), None
    if engine.scripted("fail-start"):
        sys.exit("scripted: no such model")
    memory = SharedMemory(create=True, size=1)
    resource_tracker.unregister(memory._name, "shared_memory")  # so that a kill leaves it behind
    (args.script / f"stock-{os.getpid()}.shm").write_text(memory.name)
    await engine.while_scripted("slow-start")
    if args.certfile:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(args.certfile)
    runner = web.ServerRunner(web.Server(engine.handle))
    await runner.setup()
    await web.TCPSite(runner, args.host, args.port, ssl_context=context).start()
    await asyncio.Event().wait()


def open_scripted_connections(engine):
    """As libraries do, which keep their connections for the next use."""
    kept = []
    if (port := engine.script / "connect-to-port").exists():
        kept.append(socket.create_connection(("127.0.0.1", int(port.read_text()))))
    if (path := engine.script / "outside.sock").exists():
        kept.append(socket.socket(socket.AF_UNIX))
        kept[-1].connect(str(path))
    return kept


def main():
    args = parse(sys.argv[1:])
    if args.worker:
        line = lifeline.join(Role.WORKER)
        print(flush=True)
        for _ in range(60_000):
            with progress.quick_task():
                if (args.script / f"{line.assignment.engine}.stuck-worker").exists():
                    threading.Event().wait(60)
            time.sleep(0.05)
        return
    if not is_supervised():
        asyncio.run(serve_stock(args))
    engine = Engine(lifeline.join(Role.SERVER), args.script)
    if engine.scripted("fail-start"):
        print("scripted: no such model")
        sys.exit(7)
    asyncio.run(engine.while_scripted("slow-import"))
    with engine.line.failures_reported():
        engine.read_inputs(args)
    engine.load(args.gpus)
    engine.connections = open_scripted_connections(engine)
    if engine.scripted("semaphore"):  # as a progress bar makes one
        engine.lock = multiprocessing.get_context("spawn").Lock()
    memory = SharedMemory(create=True, size=1)
    if engine.scripted("leak"):
        resource_tracker.unregister(memory._name, "shared_memory")
    (args.script / f"{engine.id}.shm").write_text(memory.name)
    worker = subprocess.Popen(
        [sys.executable, "-m", MODULE, "--worker", "--script", args.script],
        stdout=subprocess.PIPE,
        start_new_session=engine.scripted("own-session"),
    )
    worker.stdout.readline()
    if engine.scripted("fail-after-worker"):
        worker.kill()
        time.sleep(0.5)  # as an engine's shutdown takes
        sys.exit("scripted: the KV cache is too small")
    asyncio.run(serve(engine))
