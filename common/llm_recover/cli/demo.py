"""Starts a protected server, asks a question, kills the primary and asks again."""

import http.client
import json
import os
import signal
import socket
import time
from contextlib import closing, suppress

from rich.console import Console

from llm_recover.cli.background import BackgroundReplica, in_background
from llm_recover.console import printable
from llm_recover.engine.control import EngineStatus
from llm_recover.engine.plugin import installed_plugins
from llm_recover.errors import DeviceError, RecoverError, UsageError
from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.supervisor.client import get_status
from llm_recover.supervisor.recoveries import format_phases

# The demo talks to nothing but itself and the model hub.
_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def run_demo(engine: str, model: str) -> None:
    plugins = installed_plugins()
    if engine not in plugins:
        raise UsageError(f"there is no plugin for {engine!r}; choose from {', '.join(plugins)}")
    gpu = not is_on(CPU_VARIABLE, os.environ) and _has_gpu()
    port = _free_port()
    console.print(f"Starting {model} with {engine} on the {'GPU' if gpu else 'CPU'}.", style="bold")
    environment = {**_LOOPBACK, **os.environ, CPU_VARIABLE: str(int(not gpu))}
    with in_background([], plugins[engine].demo_command(model, port, gpu), environment) as replica:
        primary = _wait_for("serving", "Starting the primary", replica)
        _wait_for("parked", "Preparing its shadow", replica)
        asked_at = time.perf_counter()
        warm = _ask(port, model, "What is the capital of France?") - asked_at

        console.print(f"\nkill -9 {' '.join(map(str, primary.pids))}", style="bold red")
        killed_at = time.perf_counter()
        for pid in primary.pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        gap = _ask(port, model, "What is the capital of Italy?") - killed_at

        recovery = get_status(replica.directory).recoveries[-1]
        console.print(f"\nFrom the kill to the next first token: {gap:6.2f} s", style="bold green")
        console.print(f"A first token without a failure:       {warm:6.2f} s")
        console.print(f"Starting the engine:                   {primary.start_seconds:6.2f} s")
        console.print(f"Promotion: {format_phases(recovery.phases)}", style="dim")


def _has_gpu() -> bool:
    try:
        from llm_recover.memory.cuda import visible_gpus

        return bool(visible_gpus())
    except DeviceError:
        return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def _wait_for(state: str, activity: str, replica: BackgroundReplica) -> EngineStatus:
    began = time.monotonic()
    if not console.is_terminal:
        console.print(f"{activity}...")
    with console.status(activity) as spinner:
        for status in replica.statuses(activity.lower()):
            for engine in status.engines:
                if engine.state == state:
                    console.print(f"{activity} took {engine.start_seconds:.1f} s.")
                    return engine
            spinner.update(f"{activity}: {time.monotonic() - began:.0f} s")
    raise AssertionError("`statuses` ends only by raising")


def _ask(port: int, model: str, question: str) -> float:
    """Print the answer as it streams, and return when its first token came."""
    console.print(f"\n> {question}", style="bold")
    messages = [{"role": "user", "content": question}]
    request = {"model": model, "messages": messages, "max_tokens": 24, "temperature": 0}
    first_token_at = None
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        body, headers = json.dumps(request | {"stream": True}), {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RecoverError(f"the server answered {response.status}: {response.read()!r}")
        for line in response:
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: ")).get("choices", []):
                    if text := choice["delta"].get("content"):
                        first_token_at = first_token_at or time.perf_counter()
                        console.print(printable(text.replace("\n", " ")), end="")
    console.print()
    if first_token_at is None:
        raise RecoverError("the answer was empty")
    return first_token_at
