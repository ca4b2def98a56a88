"""The program that checks a snapshot's images and writes them out as CRIU's own files."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from llm_recover.archive.files import ArchiveReader, create_private
from llm_recover.snapshot.process import helper
from llm_recover.system.processes import step_aside


def main(archive: str, index_checksum: str, directory: str, priority: str) -> None:
    """`priority` is "idle" if nobody is waiting."""
    if priority == "idle":
        step_aside(os.getpid())
    helper.keep_freed_memory()

    def write(name: str) -> None:
        with create_private(Path(directory, name)) as image:
            image.writelines(reader.read(name))

    # A file takes one write at a time, so several are written at once.
    with (
        closing(ArchiveReader(Path(archive), index_checksum)) as reader,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as writers,
    ):
        list(writers.map(write, reader.index))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
