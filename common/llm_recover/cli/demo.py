"""Starts a protected server, and kills its engine in the middle of an answer."""

import http.client
import itertools
import json
import os
import signal
import socket
import time
from collections.abc import Iterator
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

_QUESTION = "What is the capital of France, and what is it known for?"
_TOKENS = 48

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
        unbroken, _ = _show(_ask(port, model))
        resumed, pause = _show(_ask(port, model), primary, kill_after=len(unbroken) // 3)
        recoveries = get_status(replica.directory).recoveries
        if not recoveries:
            raise RecoverError("the answer was over before the kill; try a model that says more")
        # Half-precision kernels may round a prefill otherwise than the steps that it repeats.
        verdict = "the same" if "".join(resumed) == "".join(unbroken) else "not the same"
        console.print(f"\nThe two answers are {verdict}.", style="bold green")
        console.print(f"The longest pause in the second: {pause:6.2f} s", style="bold green")
        console.print(f"Starting the engine took:        {primary.start_seconds:6.2f} s")
        console.print(f"Promotion: {format_phases(recoveries[-1].phases)}", style="dim")


def _show(
    answer: Iterator[str], victim: EngineStatus | None = None, kill_after: int = 0
) -> tuple[list[str], float]:
    """Print the answer as it streams. Returns its pieces and the longest time between two."""
    console.print(f"\n> {_QUESTION}", style="bold")
    pieces, times = [], []
    for piece in answer:
        pieces.append(piece)
        times.append(time.perf_counter())
        console.print(printable(piece.replace("\n", " ")), end="")
        if victim and len(pieces) == kill_after:
            for pid in victim.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            console.print(f" [kill -9 {' '.join(map(str, victim.pids))}]", style="bold red", end="")
    console.print()
    return pieces, max((b - a for a, b in itertools.pairwise(times)), default=0)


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


def _ask(port: int, model: str) -> Iterator[str]:
    messages = [{"role": "user", "content": _QUESTION}]
    request = {"model": model, "messages": messages, "max_tokens": _TOKENS, "temperature": 0}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        body, headers = json.dumps(request | {"stream": True}), {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RecoverError(f"the server answered {response.status}: {response.read()!r}")
        for line in response:
            event = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
            if "error" in event:
                raise RecoverError(f"the answer broke off: {event['error']}")
            for choice in event.get("choices", []):
                if text := choice["delta"].get("content"):
                    yield text
