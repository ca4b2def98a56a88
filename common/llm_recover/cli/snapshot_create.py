"""`llm-recover snapshot create`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from llm_recover import options
from llm_recover.cli.snapshots import progress_bar
from llm_recover.contract.plugin import plugin_for
from llm_recover.errors import UsageError
from llm_recover.servers.background import in_background
from llm_recover.snapshot.store import Snapshot
from llm_recover.system.console import printable


def create_snapshot(command: Sequence[str], flags: Mapping[str, str]) -> None:
    service = plugin_for(command).describe(command)
    flags = {**service.flags, **flags}
    if not options.resolve(flags, os.environ).snapshot_dir:
        raise UsageError("--snapshot-dir PATH is required")
    words = ["--unreachable", *options.as_words(flags)]
    with in_background(words, command, os.environ) as replica, progress_bar() as bar:
        task = bar.add_task("Starting the engine", total=None)
        for status in replica.statuses("taking the snapshot"):
            snapshot = status.snapshot
            if status.state != "serving":
                continue
            if snapshot is None:
                raise UsageError("a snapshot of several GPUs needs --snapshot-multi-gpu")
            if snapshot.path:
                with closing(Snapshot(Path(snapshot.path))) as created:
                    created.keep()
                break
            if snapshot.expected_bytes:
                total = max(snapshot.expected_bytes, snapshot.captured_bytes)
                bar.update(
                    task, description="Capturing", completed=snapshot.captured_bytes, total=total
                )
            else:
                bar.update(task, description="Preparing a shadow")
    assert snapshot is not None
    print(printable(snapshot.path))
