"""Loads models through a plugin, each in a fork of one process that has imported the engine.

Run with an engine's name. It reads jobs as lines of JSON, and answers each with a pid and a status.
The forks stop once they have their models. Only the supervisor is missing.
"""

import importlib
import json
import os
import secrets
import signal
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch

from llm_recover.contract import control
from llm_recover.contract.plugin import Endpoint
from llm_recover.contract.roles import Place
from llm_recover.engine import lifeline
from tests.matrix.loaders.inspection import describe
from tests.simulated_gpu.torch_on_host import TorchOnHost


def _ignore(*_):
    pass


def _assign(job):
    assignment = control.Assignment(
        engine="e1",
        http_socket="",
        endpoint=Endpoint("127.0.0.1", 0),
        gms_sockets=[job["gms"]],
        timeout=60,
        shadows=0,
        shadow_memory=None,
        plans=[],
        reload_weights=False,
        run_loader=job["run_loader"],
        beside_primary=False,
        keep_kv=False,
        seed=0,
        secret=secrets.token_hex(16),
    )
    lifeline._lifelines[os.getpid()] = SimpleNamespace(
        assignment=assignment,
        place=Place(),
        hold_rank=_ignore,
        report_leftover=_ignore,
        send=_ignore,
        failures_reported=nullcontext,
        before_suspend=[],
        after_resume=[],
    )


def _park_and_promote(park, promote, planned_bytes):
    """The device memory that parking gives back, and that promotion takes."""
    warming_up = torch.cuda.mem_get_info()[0]
    park()
    parked = torch.cuda.mem_get_info()[0]
    promote()
    taken = parked - torch.cuda.mem_get_info()[0]
    return {"given_back": parked - warming_up, "taken": taken, "planned": planned_bytes}


def _run(engine, job):
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        _assign(job)
        models = engine.load(job["arguments"], TorchOnHost)
        found = describe(models)
        if job["cache"]:
            found["cache"] = _park_and_promote(*engine.cache_calls())
        Path(job["result"]).write_bytes(msgspec.json.encode(found))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # a failing SGLang sends it to its parent
    engine = importlib.import_module(f"tests.matrix.loaders.{sys.argv[1]}_load")
    for job in map(json.loads, sys.stdin):
        engine.prepare(job["arguments"])
        if not (pid := os.fork()):
            status = _run(engine, job)
            sys.stderr.flush()
            sys.stdout.flush()
            os._exit(status)
        print(pid, file=answers)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers)


if __name__ == "__main__":
    main()
