"""The engine over several hosts. Each step needs every part, and leaves evidence in the script.

`steps` gets a line for each step of each part, with its engine's secret. `overlap` comes into being
if a part finds that another engine writes to its KV cache, or takes part in its steps.
"""

import asyncio
import json
import os

import msgspec

from llm_recover.contract.kv import KvVerdict
from llm_recover.contract.plans import KvPlan, RankPlan
from llm_recover.engine import progress

_DIALS = 6000


class OtherParts:
    """The API server's end. Calls reach all parts at once, and take turns."""

    def __init__(self, engine, count):
        self._engine = engine
        self._count = count
        self._streams = {}  # by node
        self._turn = asyncio.Lock()

    async def gather(self):
        if not self._count:
            return
        are_all_here = asyncio.Event()

        async def greet(reader, writer):
            self._streams[int(await reader.readline())] = reader, writer
            if len(self._streams) == self._count:
                are_all_here.set()

        rendezvous = self._engine.line.assignment.rendezvous
        self._server = await asyncio.start_server(
            greet, rendezvous.leader_host, rendezvous.first_port
        )
        await are_all_here.wait()

    async def call(self, name, *arguments):
        if not self._count:
            return []
        return await asyncio.shield(self._call(name, arguments))  # a client may leave meanwhile

    async def step(self):
        if self._count:
            note_step(self._engine)
            if set(await self.call("step")) != {self._engine.line.assignment.secret}:
                (self._engine.script / "overlap").touch()

    async def _call(self, name, arguments):
        streams = [self._streams[node] for node in sorted(self._streams)]
        async with self._turn:
            try:
                with self._engine.line.failures_reported():
                    for _, writer in streams:
                        writer.write(json.dumps([name, arguments]).encode() + b"\n")
                    return [json.loads(await reader.readuntil()) for reader, _ in streams]
            except (OSError, EOFError):
                await asyncio.sleep(600)  # an engine's own crash handling is slow


def note_step(engine):
    log = os.open(engine.script / "steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(log, f"{engine.line.assignment.secret[:8]}\n".encode())
    os.close(log)


async def serve_as_part(engine, node):
    reader, writer = await _dial(engine.line.assignment.rendezvous)
    writer.write(b"%d\n" % node)
    with engine.line.failures_reported():
        while True:
            name, arguments = json.loads(await reader.readuntil())
            answer = await _obey(engine, name, arguments)
            writer.write(msgspec.json.encode(answer) + b"\n")


async def _dial(rendezvous):
    for _ in range(_DIALS):
        try:
            return await asyncio.open_connection(rendezvous.leader_host, rendezvous.first_port)
        except OSError:
            await asyncio.sleep(0.05)
    raise TimeoutError("the API server does not answer")


async def _obey(engine, name, arguments):
    match name:
        case "first bytes":
            return [rank.read(1)[0] for rank in engine.ranks]
        case "plans":
            return [RankPlan(rank.plan, KvPlan(0, 0)) for rank in engine.ranks]
        case "take over":
            verdict, timeout = arguments
            return engine.cache.take_over(KvVerdict(verdict), timeout)
        case "step":
            await engine.while_scripted("stuck-part")
            progress.count_step()
            note_step(engine)
            return engine.line.assignment.secret
