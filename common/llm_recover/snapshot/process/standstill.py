"""Keeps a dumped tree stopped until its last pages have been read.

CRIU puts the processes' own pages into its pipes, not copies, and lets the processes go on without
waiting for the reader. What they wrote next would be in the images, and would corrupt every clone.
With `--leave-stopped` CRIU would not unlock their TCP sockets, so a script stops them instead.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from llm_recover.system import scarcity

# The tree is still frozen at post-dump, so the signals act before any of its code runs again.
# Its leader must be able to end it if the supervisor dies, and only waits, so it is not stopped.
_SCRIPT = """#!/bin/sh
set -e
stop_descendants() {
    for child in $(cat /proc/"$1"/task/*/children); do
        kill -STOP "$child"
        stop_descendants "$child"
    done
}
if [ "$CRTOOLS_SCRIPT_ACTION" = post-dump ]; then stop_descendants %d; fi
"""


@asynccontextmanager
async def after_dump(leader: int) -> AsyncIterator[str]:
    """Gives the path for CRIU's `--action-script`. At the end the tree goes on."""
    # In memory, since the temporary folder may forbid running programs.
    script = await scarcity.retry_call(os.memfd_create, "stop-after-dump")
    try:
        os.write(script, (_SCRIPT % leader).encode())
        yield f"/proc/{os.getpid()}/fd/{script}"
    finally:
        os.close(script)
        await scarcity.retry_call(_continue_tree, leader)


def _continue_tree(leader: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.resume()
