"""Starts a protected server, and kills its engine in the middle of an answer."""

import itertools
import json
import os

from llm_recover.contract.plugin import installed_plugins
from llm_recover.contract.status import EngineStatus
from llm_recover.errors import RecoverError, UsageError
from llm_recover.options import CPU_VARIABLE
from llm_recover.servers.activities import announced, plain_console
from llm_recover.servers.background import free_port, in_background, kill_engine, usable_gpus
from llm_recover.servers.client import Answer, CompletionClient
from llm_recover.supervisor.client import get_status
from llm_recover.supervisor.state.recoveries import describe_kept, format_phases
from llm_recover.system.console import printable

# The demo talks to nothing but itself and the model hub.
_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

_QUESTION = "What is the capital of France, and what is it known for?"
_TOKENS = 48

# The question follows a long text, since a restart would have to prefill that again.
_TOWNS = "Lyon", "Lille", "Nantes", "Marseille", "Bordeaux", "Toulouse", "Nice", "Rennes"
_DIARY = "".join(
    f"We took the morning train from {start} to {end}, and walked through the old town. "
    for start, end in itertools.permutations(_TOWNS, 2)
)
_TEMPLATE_TOKENS = 100  # with the question
_CHARACTERS_PER_TOKEN = 3.5  # tokenizers put more than that of such words into one

console = plain_console()


def run_demo(engine: str, model: str) -> None:
    plugins = installed_plugins()
    if engine not in plugins:
        raise UsageError(f"there is no plugin for {engine!r}; choose from {', '.join(plugins)}")
    has_gpu = bool(usable_gpus())
    device = "GPU" if has_gpu else "CPU"
    port = free_port()
    console.print(f"Starting {model} with {engine} on the {device}.", style="bold")
    environment = {**_LOOPBACK, **os.environ, CPU_VARIABLE: "0" if has_gpu else "1"}
    command = plugins[engine].demo_command(model, port, has_gpu)
    with in_background([], command, environment) as replica:
        with announced(console, "Starting the primary") as activity:
            primary = replica.wait_for("serving", activity)
        with announced(console, "Preparing its shadow") as activity:
            replica.wait_for("parked", activity)
        client = CompletionClient(port)
        request = _long_request(client, model)
        unbroken = _ask(client, request)
        resumed = _ask(client, request, primary, kill_after=len(unbroken.pieces) // 3)
        recoveries = get_status(replica.directory).recoveries
        if not recoveries:
            raise RecoverError("the answer was over before the kill; try a model that says more")
        # They may differ: in half precision, the prefill that resumes a stream need not round as
        # the steps that it repeats did.
        likeness = "the same" if resumed.text == unbroken.text else "not the same"
        console.print(f"\nThe two answers are {likeness}.", style="bold green")
        _show_time("The longest pause in the second", resumed.longest_pause(), "bold green")
        prefill = f"Prefilling its {unbroken.prompt_tokens} tokens took"
        _show_time(prefill, unbroken.first_token_seconds)
        _show_time("Starting the engine took", primary.start_seconds or 0)
        console.print(f"In the failover, {printable(describe_kept(recoveries[-1]))}.")
        console.print(f"Promotion: {format_phases(recoveries[-1].phases)}", style="dim")


def _show_time(label: str, seconds: float, style: str | None = None) -> None:
    console.print(f"{label + ':':33}{seconds:6.2f} s", style=style)


def _long_request(client: CompletionClient, model: str) -> dict[str, object]:
    context = json.loads(client.get("/v1/models"))["data"][0]["max_model_len"]
    characters = int((context - _TOKENS - _TEMPLATE_TOKENS) * _CHARACTERS_PER_TOKEN)
    diary, _, _ = _DIARY[:characters].rpartition(".")
    return {
        "model": model,
        "messages": [{"role": "user", "content": f"{diary}.\n\n{_QUESTION}"}],
        "max_tokens": _TOKENS,
        "temperature": 0,
        "stream_options": {"include_usage": True},
    }


def _ask(
    client: CompletionClient,
    request: dict[str, object],
    victim: EngineStatus | None = None,
    kill_after: int = 0,
) -> Answer:
    """Prints the answer as it streams, and kills the `victim` after `kill_after` pieces."""

    def show(answer: Answer) -> None:
        console.print(printable(answer.pieces[-1].replace("\n", " ")), end="")
        if victim and len(answer.pieces) == kill_after:
            kill_engine(victim)
            console.print(f" [kill -9 {' '.join(map(str, victim.pids))}]", style="bold red", end="")

    console.print(f"\n> [a long travel diary] {_QUESTION}", style="bold")
    answer = client.stream(request, show)
    console.print()
    if answer.error:
        raise RecoverError(answer.error)
    return answer
