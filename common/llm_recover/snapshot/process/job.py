"""A job of the NVIDIA driver's, within which processes can be checkpointed with shared memory.

As a program, `python job.py FILE COMMAND...` runs under `cuda-checkpoint --launch-job`. That keeps
the job's state in a file which only its own descendants can open, and which a checkpoint changes.
This moves it to where CRIU saves it, so that each clone has a copy. It needs no other package.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

LAUNCHER = "cuda-checkpoint"
VARIABLE = "CUDA_CHECKPOINT_JOB_FILE"
FILE_NAME = "cuda-job"


def wrap(command: Sequence[str], scratch: Path) -> list[str]:
    program = [sys.executable, "-I", "-S", __file__, str(scratch / FILE_NAME)]
    return [LAUNCHER, "--launch-job", *program, *command]


def main(file: str, *command: str) -> None:
    if VARIABLE not in os.environ:
        sys.exit(f"{LAUNCHER} has made no job; it must be of driver 610 or newer")
    Path(file).write_bytes(Path(os.environ[VARIABLE]).read_bytes())
    os.execvpe(command[0], command, os.environ | {VARIABLE: file})


if __name__ == "__main__":
    main(*sys.argv[1:])
