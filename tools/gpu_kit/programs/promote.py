"""`SIZE MODEL`: a whole failover of the small engine, which keeps a KV cache of that size."""

import os
import sys
import time

from gpu_kit.programs.common import print_result, require_room
from llm_recover.servers.background import free_port, in_background, kill_engine
from llm_recover.servers.client import Answer, CompletionClient
from llm_recover.supervisor.client import get_status
from small_engine.settings import parse_size

_PROMPT = "".join(f"Failover {number:02} begins with a kill. " for number in range(15))
_QUESTION = {"prompt": _PROMPT, "max_tokens": 16, "temperature": 0}


def measure(size: str, model: str) -> dict[str, object]:
    weights = parse_size(model.removeprefix("seeded:"))
    require_room(parse_size(size) + weights)
    client = CompletionClient(free_port())
    engine = [sys.executable, "-m", "small_engine", model, "--device=cuda"]
    engine += [f"--kv-cache-size={size}", f"--port={client.port}"]
    with in_background([], engine, os.environ) as replica:
        primary = replica.wait_for("serving", "Starting the primary")
        shadow = replica.wait_for("parked", "Preparing its shadow")
        before = _ask(client)
        killed_at = time.perf_counter()
        kill_engine(primary)
        after = _ask(client)
        recovery = get_status(replica.directory).recoveries[0]
        if recovery.path != "shadow":
            raise replica.failure("The promotion", f"the recovery was by {recovery.path}")
    if after.text != before.text:
        sys.exit(f"the shadow answered {after.text!r}, and the primary {before.text!r}")
    return {
        "seconds": recovery.seconds,
        "phases": recovery.phases,
        "kept_tokens": recovery.kept_tokens,
        "why_none_kept": recovery.why_none_kept,
        "uncached_first_token_seconds": before.first_token_seconds,
        "kill_to_first_token_seconds": after.times[0] - killed_at,
        "primary_start_seconds": primary.start_seconds,
        "shadow_start_seconds": shadow.start_seconds,
    }


def _ask(client: CompletionClient) -> Answer:
    answer = client.stream(_QUESTION)
    if answer.error:
        sys.exit(answer.error)
    return answer


if __name__ == "__main__":
    result = measure(*sys.argv[1:])
    print_result(result)
    if why := result["why_none_kept"]:
        sys.exit(f"none of the KV cache was kept: {why}")
