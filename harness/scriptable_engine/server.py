"""The API server's start, under a supervisor and as a stock engine."""

import asyncio
import functools
import mmap
import multiprocessing
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from aiohttp import web

from harness.scriptable_engine import lineage
from harness.scriptable_engine.command import MODULE
from harness.scriptable_engine.engine import Engine
from harness.scriptable_engine.routes import handle
from llm_recover.contract import operations
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline
from llm_recover.engine.server.agent import Agent
from llm_recover.engine.supervision import is_supervised


async def serve(engine):
    handler = functools.partial(handle, engine)
    server = web.Server(handler, handler_cancellation=True, auto_decompress=False)
    runner = web.ServerRunner(server)
    await runner.setup()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, engine.raise_on_signal)
    await web.UnixSite(runner, engine.line.assignment.http_socket).start()
    engine.line.offer_on_loop(operations.Replay, engine.settings.replay)
    await Agent(engine, engine.line).start()
    await asyncio.Event().wait()


async def serve_stock(args):
    engine = Engine(None, args.script)
    if engine.scripted("fail-start"):
        sys.exit("scripted: no such model")
    memory = SharedMemory(create=True, size=1)
    resource_tracker.unregister(memory._name, "shared_memory")  # so that a kill leaves it behind
    (args.script / f"stock-{os.getpid()}.shm").write_text(memory.name)
    await engine.while_scripted("slow-start")
    context = None
    if args.certfile:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(args.certfile)
    runner = web.ServerRunner(web.Server(functools.partial(handle, engine)))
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


def compile_kernel():
    """As engines do: it maps a file from a cache in `HOME`, and keeps a log open there."""
    cache = Path.home() / ".cache" / "scripted"
    cache.mkdir(parents=True, exist_ok=True)
    if not (cache / "kernel.so").exists():
        (cache / "kernel.so").write_text("the kernel")
    with (cache / "kernel.so").open("rb") as file:
        code = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return code, (cache / "jit.log").open("a")


def run(args):
    if not is_supervised():
        asyncio.run(serve_stock(args))
        return
    other_parts = 0 if args.every_api else args.nodes - 1
    line = lifeline.join(Role.SERVER, Place(tp=args.node_rank))
    engine = Engine(line, args.script, other_parts)
    if engine.scripted("fail-start"):
        print("scripted: no such model")
        sys.exit(7)
    asyncio.run(engine.while_scripted("slow-import"))
    with engine.line.failures_reported():
        engine.read_inputs(args)
    engine.load(args.gpus, args.node_rank)
    engine.connections = open_scripted_connections(engine)
    if engine.scripted("semaphore"):  # as a progress bar makes one
        engine.lock = multiprocessing.get_context("spawn").Lock()
    if engine.scripted("kernel"):
        engine.kernel = compile_kernel()
    if lineage.modules():
        children = [lineage.describe_child(SCRIPTED_RANK="1")]
        children.append(lineage.describe_child(SCRIPTED_EARLY="1"))
        engine.lineage = [lineage.describe(), *children]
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
