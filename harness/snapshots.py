"""What the tests of snapshots share."""

import asyncio
import functools
from pathlib import Path

from harness.servers import ROOT
from llm_recover.errors import UsageError
from llm_recover.snapshot.process.criu import Criu

CRIU = ROOT / ".tools" / "criu" if (ROOT / ".tools" / "criu").exists() else Path("criu")


@functools.cache
def why_no_snapshots():
    try:
        asyncio.run(Criu.find(CRIU, ROOT))
    except UsageError as error:
        return str(error)
    return None


def snapshot_variables(directory):
    chosen = {"LLM_RECOVER_CRIU": str(CRIU)} if CRIU.is_absolute() else {}
    return {"LLM_RECOVER_SNAPSHOT_DIR": str(directory), **chosen}


def snapshots_where_possible(directory):
    return {} if why_no_snapshots() else snapshot_variables(directory)


def flip_bit(path, position):
    """`position` runs from 0 to 1."""
    with path.open("r+b") as file:
        file.seek(int(position * (path.stat().st_size - 1)))
        (byte,) = file.peek(1)[:1]
        file.write(bytes([byte ^ 1]))
