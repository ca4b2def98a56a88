"""A replica of the scriptable engine."""

import sys

import httpx

from harness.scriptable_engine.command import MODULE
from harness.servers import BIN, Replica, environment, free_port


class ScriptedReplica(Replica):
    def __init__(
        self,
        directory,
        *options,
        script=(),
        arguments=(),
        env=None,
        port=None,
        script_dir=None,
        via=(),
    ):
        self.script_dir = script_dir or directory / "script"
        self.script_dir.mkdir(parents=True, exist_ok=True)
        self.script(*script)
        port = port or free_port()
        engine = [sys.executable, "-m", MODULE, "--port", port, "--script", self.script_dir]
        self.engine_command = engine
        command = [*via, BIN / "llm-recover", "serve", *options, "--", *engine, *arguments]
        super().__init__(command, directory, environment(**(env or {})), port)
        self.http = httpx.Client(base_url=self.url, timeout=20, trust_env=False, verify=False)

    def script(self, *behaviours):
        for behaviour in behaviours:
            (self.script_dir / behaviour).touch()

    def unscript(self, behaviour):
        (self.script_dir / behaviour).unlink()

    def answering_engine(self):
        return self.http.get("/").raise_for_status().json()["engine"]

    def wait_for_count(self, name, count=1):
        self.wait_until(lambda: self.http.get("/counts").json()[name] >= count)

    def stop(self):
        self.http.close()
        return super().stop()
