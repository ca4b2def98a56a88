"""One stream of the trained model is killed in mid-answer, and compared with an unbroken one."""

from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.kept_kv import streams
from benchmarks.kept_kv.results import LongPrompt
from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import settle
from harness import engines
from harness.engines import EngineKind

PROMPT_TOKENS = 2000
_ANSWER_TOKENS = 64
_TEXT = "".join(f"On day {day} the ship sailed {day * 7 % 90} miles north. " for day in range(300))


def measure(kind: EngineKind, directory: Path) -> LongPrompt:
    model = engines.model_path()
    prompt = AutoTokenizer.from_pretrained(model).encode(_TEXT)[:PROMPT_TOKENS]
    flags = *kind.cpu_flags, kind.context_flag, "4096"
    setup = Setup(kind, model, flags, directory, can_snapshot=False)
    with setup.protected(shadows=1, snapshots=False) as replica:
        replica.wait_for("serving")
        request = replica.request(prompt, _ANSWER_TOKENS, logprobs=1)
        # With a salt, so that the killed stream finds none of this one's blocks.
        unbroken = streams.client_of(replica).stream(request | {"cache_salt": "unbroken"})
        assert unbroken.error is None, unbroken.error
        replica.wait_for("parked")
        settle()
        killed = streams.kill_under(replica, [request])
    (answer,) = killed.answers
    pairs = list(zip(answer.tokens, unbroken.tokens, strict=False))
    return LongPrompt(
        prompt_tokens=len(prompt),
        first_token=answer.first_token_seconds,
        pause=killed.pause,
        has_same_tokens=all(found.text == expected.text for found, expected in pairs),
        largest_difference=max(abs(found.logprob - expected.logprob) for found, expected in pairs),
        recovery=killed.recovery,
    )
