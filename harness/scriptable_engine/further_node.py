"""The one process of a node that has no API server."""

import asyncio
import signal

from harness.scriptable_engine.engine import Engine
from harness.scriptable_engine.parts import serve_as_part
from llm_recover.contract.roles import Place, Role
from llm_recover.engine import lifeline


def run(args):
    engine = Engine(lifeline.join(Role.WORKER, Place(tp=args.node_rank)), args.script)
    signal.signal(signal.SIGUSR1, lambda *_: engine.raise_on_signal())
    with engine.line.failures_reported():
        engine.read_inputs(args)
        engine.load(args.gpus, args.node_rank)
    asyncio.run(serve_as_part(engine, args.node_rank))
