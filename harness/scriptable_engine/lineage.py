"""How a process came to be, for the tests of the engines' parent."""

import importlib
import multiprocessing
import os
import random


def modules():
    """Those for the parent. Each must have `IMPORTED_BY`, a pid."""
    return os.environ.get("SCRIPTED_IMPORTS", "").split()


def describe():
    importers = {name: importlib.import_module(name).IMPORTED_BY for name in modules()}
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "session": os.getsid(0),
        "inherited": [name for name, pid in importers.items() if pid != os.getpid()],
        "random": random.random(),
        "authkey": multiprocessing.current_process().authkey.hex(),
        "rank": os.environ.get("SCRIPTED_RANK"),
    }


def describe_child(**variables):
    """Spawns one as engines do: with variables that are set just for that."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_report, args=[theirs])
    os.environ.update(variables)
    child.start()
    for name in variables:
        del os.environ[name]
    description = ours.recv()
    child.join()
    return description | {"exit_status": child.exitcode}


def _report(connection):
    connection.send(describe())
    raise SystemExit(5)
