"""The program that checks a snapshot's images and writes them out as CRIU's own files."""

import os
import sys
from contextlib import closing
from pathlib import Path

from llm_recover.archive.files import ArchiveReader, create_private
from llm_recover.snapshot.process import helper
from llm_recover.system.processes import step_aside


def main(archive: str, index_checksum: str, directory: str) -> None:
    step_aside(os.getpid())  # nobody is waiting for it
    helper.keep_freed_memory()
    with closing(ArchiveReader(Path(archive), index_checksum)) as reader:
        for name in reader.index:
            with create_private(Path(directory, name)) as image:
                image.writelines(reader.read(name))


if __name__ == "__main__":
    helper.run(lambda: main(*sys.argv[1:]))
