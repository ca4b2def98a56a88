"""A temporary folder and a reader of the log that belong to one replica, and so may fail it."""

import fcntl
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

# Put before the replica's command, so that other programs' files in /dev/shm do not count.
OWN_DEV_SHM = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"


class Surroundings:
    """Start the replica in `directory`, with `via` before its command and with `variables`."""

    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.temporary = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))  # short, for sockets
        self._log = directory / "output.log"
        self._pipe = directory / "output.fifo"
        self._stalled_until = 0
        os.mkfifo(self._pipe)
        self.variables = {"TMPDIR": self.temporary}
        self.via = *OWN_DEV_SHM, "sh", "-c", 'exec "$@" >"$0" 2>&1', self._pipe
        threading.Thread(target=self._read_log, daemon=True).start()

    def stall_log(self, seconds):
        self._stalled_until = time.monotonic() + seconds

    def clean_temporary_folder(self):
        for entry in self.temporary.glob("llm-recover-*"):
            shutil.rmtree(entry, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.temporary, ignore_errors=True)

    def _read_log(self):
        with self._pipe.open("rb", buffering=0) as pipe, self._log.open("ab", buffering=0) as log:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)  # so that a stall is felt at once
            while data := pipe.read(4096):
                log.write(data)
                time.sleep(max(self._stalled_until - time.monotonic(), 0))
