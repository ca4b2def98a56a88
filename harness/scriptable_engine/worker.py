"""The second process, which only waits, or hangs if the script says so."""

import threading
import time

from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline, progress


def run(args):
    line = lifeline.join(Role.WORKER)
    print(flush=True)  # the server waits for this line
    for _ in range(60_000):
        with progress.quick_task():
            if (args.script / f"{line.assignment.engine}.stuck-worker").exists():
                threading.Event().wait(60)
        time.sleep(0.05)
