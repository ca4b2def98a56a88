"""The parent: `python -m llm_recover.engine.forking.parent PLAN`.

Its standard input is a socket, on which the supervisor asks for the first process of each engine.
"""

import functools
import gc
import multiprocessing
import os
import secrets
import socket
import sys

import msgspec
import setproctitle

from llm_recover.engine import cloning
from llm_recover.engine.forking import imports, spawning
from llm_recover.engine.forking.server import Server
from llm_recover.engine.forking.variables import Variables
from llm_recover.system import loaded_files


class Plan(msgspec.Struct):
    modules: list[str]
    first_on_path: list[str]  # as for the engine's own program
    own_variables: list[str]  # those in which engines differ


def main(plan: Plan) -> None:
    # Now, while the library can still find the room for a title: engines give theirs later.
    _set_title("llm-recover parent")
    supervisor = socket.socket(fileno=os.dup(0))
    if not sys.flags.safe_path:
        sys.path[:1] = plan.first_on_path
    variables = Variables(plan.own_variables)
    gc.disable()  # its rounds would take a fifth of the time, and find little
    with variables.watched():
        imports.import_harmless(plan.modules)
    cloning.prune()
    gc.freeze()  # or a collection in a child would write to every object, and so copy its page
    gc.enable()
    loaded = [*loaded_files.imported(), *loaded_files.mapped([os.getpid()])]
    why_outdated = functools.partial(loaded_files.first_change, loaded_files.stamps(loaded))
    server = Server(variables, why_outdated)
    newborn = spawning.leave_copy(server, server.serve(supervisor))
    cloning.reseed(secrets.randbits(32))
    multiprocessing.current_process().authkey = secrets.token_bytes(32)
    _set_title(" ".join(newborn.command.words))
    newborn.command.run()


def _set_title(title: str) -> None:
    name = setproctitle.getthreadtitle()
    setproctitle.setproctitle(title.encode(errors="replace").decode())
    setproctitle.setthreadtitle(name)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=Plan))
