"""Starts real servers on loopback, watches them, and ends them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from llm_recover.gms import client
from llm_recover.servers.background import free_port as free_port
from llm_recover.servers.background import is_alive as is_alive
from llm_recover.servers.background import kill_engine
from llm_recover.supervisor.client import NotRunningError, get_status

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
_AT_START = dict(os.environ)  # importing torch or an engine in a test adds to it
# PYTEST_CURRENT_TEST would make the environments differ between tests that share a snapshot.
_NOT_INHERITED = ("PYTHONDONTWRITEBYTECODE", "PYTEST_CURRENT_TEST")


def environment(**extra):
    """Ours, without anything that would configure recovery or let an engine call out."""
    inherited = {
        name: value
        for name, value in _AT_START.items()
        if not name.startswith("LLM_RECOVER") and name not in _NOT_INHERITED
    }
    paths = ["", "common", "plugins", "harness", "tests/support"]
    if "PYTEST_CURRENT_TEST" in os.environ:
        paths.append("tests/support/quick_start")
    return {
        **inherited,
        "PYTHONPATH": ":".join(str(ROOT / path) for path in paths),
        "VLLM_HOST_IP": "127.0.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "XDG_STATE_HOME": str(ROOT / "build" / "state"),  # for the records of failures
        **{name: str(value) for name, value in extra.items()},
    }


def find_program(name):
    """One that `make` has unpacked, or else the system's."""
    return shutil.which(ROOT / ".tools" / "ops" / name) or shutil.which(name)


def wait_until(condition, timeout=20, interval=0.01):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {condition}")
        time.sleep(interval)
    return value


class Server:
    """A command whose output goes to a file."""

    def __init__(self, command, directory, env, port=None, **popen):
        self.directory = directory
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        directory.mkdir(parents=True, exist_ok=True)
        self.log_path = directory / "output.log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], env=env, stdout=log, stderr=log, **popen
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def processes(self):
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def wait_until(self, condition, timeout=20, interval=None):
        def while_running():
            assert self.process.poll() is None, f"it exited:\n{self.log[-8000:]}"
            return condition()

        try:
            return wait_until(while_running, timeout, interval or max(timeout / 2000, 0.01))
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.log[-8000:]}") from None

    def wait_for_log(self, text):
        """The log, once it has the text. A supervisor writes it a moment after the deed."""
        with suppress(TimeoutError):
            wait_until(lambda: text in self.log or self.process.poll() is not None)
        log = self.log
        assert text in log, f"{text!r} is not in the log:\n{log[-8000:]}"
        return log

    def stop(self):
        if self.process.poll() is None:
            family = self.processes()
            self.process.terminate()
            try:
                self.process.wait(60)
            finally:
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Replica(Server):
    """A server with recovery on."""

    timeout = 20
    expects_alerts = True

    def __init__(self, command, directory, env, port=None, **popen):
        self.run_dir = directory / "run"
        env = {"LLM_RECOVER_DIR": str(self.run_dir), **env}
        super().__init__(command, directory, env, port, **popen)

    def status(self):
        try:
            return get_status(self.run_dir)
        except NotRunningError:
            return None

    def engines(self, state):
        status = self.status()
        return [engine for engine in status.engines if engine.state == state] if status else []

    def wait_for(self, state, count=1, interval=None):
        """The first of `count` engines in that state."""

        def first():
            found = self.engines(state)
            return found[0] if len(found) >= count else None

        return self.wait_until(first, self.timeout, interval)

    def wait_for_recovery(self, number=1):
        return self.wait_until(lambda: self.status().recoveries[number - 1 :], self.timeout)[0]

    def wait_for_alert(self):
        return self.wait_until(lambda: (s := self.status()) and s.alerts, self.timeout)[0]

    def wait_for_snapshot(self):
        """Its path, once the captured shadow is parked again or gone."""

        def path():
            status = self.status()
            assert self.expects_alerts or not (status and status.alerts), self.log[-8000:]
            return status and status.snapshot and status.snapshot.path

        return Path(self.wait_until(path, self.timeout))

    def parents(self):
        """The processes of the engines' latest parent."""
        session = int(re.findall(r"parent \(pid (\d+)\)", self.log)[-1])
        alive = [process for process in self.processes() if is_alive(process.pid)]
        found = [process for process in alive if os.getsid(process.pid) == session]
        assert found, self.log[-8000:]
        return found

    def wait_for_unpacking(self):
        """The folder of the plain images."""
        pattern = r"unpacked the snapshot's .* to (.*)"
        return Path(self.wait_until(lambda: re.findall(pattern, self.log), self.timeout)[-1])

    def kill_primary(self):
        primary = self.wait_for("serving")
        kill_engine(primary)
        return primary

    def kill_all_engines(self):
        """The primary last, so that no shadow can take over."""
        for engine in self.status().engines[::-1]:
            kill_engine(engine)

    def hand_over(self, *arguments):
        return run(BIN / "llm-recover", "failover", "--dir", self.run_dir, *arguments)

    def reload(self, *arguments, **options):
        return run(BIN / "llm-recover", "reload", "--dir", self.run_dir, *arguments, **options)

    def failures(self):
        listed = run(BIN / "llm-recover", "failures", "--json", "--dir", self.run_dir)
        return json.loads(listed.stdout)


class GmsServer(Server):
    def __init__(self, directory, *arguments, env=None):
        self.socket = directory / "gms.sock"
        command = [sys.executable, "-m", "gms_server", "--socket", self.socket, *arguments]
        super().__init__(command, directory, env or environment())
        self.wait_until(lambda: "listening" in self.log)

    def sets(self):
        return client.list_sets(self.socket)


def run(*command, env=None, timeout=300, **kwargs):
    return subprocess.run(
        [str(word) for word in command],
        env=env or environment(),
        capture_output=True,
        text=True,
        timeout=timeout,
        **kwargs,
    )
