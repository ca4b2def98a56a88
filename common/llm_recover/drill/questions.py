"""The drill's load: a few greedy streams at once, which fit the server's context."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llm_recover.errors import RecoverError
from llm_recover.servers.client import Answer, CompletionClient

Question = Mapping[str, Any]

# An answer is the shortest of these that leaves time for a kill in its middle. A fast GPU needs a
# longer one, and so does a server that sends many tokens in each piece.
_ANSWER_TOKENS = (48, 192, 768)
_ENOUGH_PIECES = 12
_ENOUGH_SECONDS = 0.25
_SPECIAL_TOKENS = 4  # that a tokenizer may add to a prompt, and an engine may keep free
_SMALLEST_CONTEXT = 24
_DEFAULT_CONTEXT = 128  # for a server that states none
_TOP_LOGPROBS = 5
_TRIAL_PROMPT = "Hello"

_LOGBOOK = [f"On day {day} the ship sailed {day * 7 % 90} miles north. " for day in range(300)]
_SHARED_PREFIX = "".join(_LOGBOOK[:16])
# A resumed stream meets the prefix cache where two prompts overlap, and where two are equal.
_SHORT_PROMPTS = (
    "The three longest rivers in Europe are",
    _SHARED_PREFIX + "The captain wrote:",
    _SHARED_PREFIX + "Then the storm came, and",
    "A recipe for bread begins with",
    "A recipe for bread begins with",
)
# Its stream shows what the kept KV cache saves.
_LONG_PROMPT = "".join(_LOGBOOK[100:]) + "In all, the voyage"


def write_questions(client: CompletionClient, kv_tokens: int | None = None) -> list[Question]:
    """The last has the long prompt. `kv_tokens` is the size of the server's cache."""
    model = json.loads(client.get("/v1/models"))["data"][0]
    context = model.get("max_model_len") or _DEFAULT_CONTEXT
    context = min(context, kv_tokens or context)
    if context < _SMALLEST_CONTEXT:
        raise RecoverError(f"a drill needs a context of {_SMALLEST_CONTEXT} tokens, not {context}")
    request = {"model": model["id"], "temperature": 0, "ignore_eos": True}
    # A server may refuse to give log-probabilities, as with --max-logprobs 0.
    scored = request | {"logprobs": _TOP_LOGPROBS}
    trial = client.stream(scored | {"prompt": _TRIAL_PROMPT, "max_tokens": 1})
    if not trial.error:
        request = scored
    answer_tokens = _answer_tokens(client, request, most=context // 2)
    # No tokenizer makes more than one token of an ASCII character.
    characters = context - answer_tokens - _SPECIAL_TOKENS
    request |= {"max_tokens": answer_tokens}
    short = [request | {"prompt": prompt[-characters:]} for prompt in _SHORT_PROMPTS]
    with_usage = request | {"stream_options": {"include_usage": True}}
    return [*short, with_usage | {"prompt": _LONG_PROMPT[-characters:]}]


def _answer_tokens(client: CompletionClient, request: Question, most: int) -> int:
    for tokens in _ANSWER_TOKENS[:-1]:
        if tokens >= most:
            break
        times = client.stream({**request, "prompt": _TRIAL_PROMPT, "max_tokens": tokens}).times
        if len(times) >= _ENOUGH_PIECES and times[-1] - times[0] >= _ENOUGH_SECONDS:
            return tokens
    return min(_ANSWER_TOKENS[-1], most)


def ask_together(
    client: CompletionClient,
    questions: Sequence[Question],
    midway: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """Calls `midway` once, as soon as one answer is well under way.

    The long prompt is prefilled alone, so that its stream is among those that have begun by then.
    """
    *short, long = questions
    has_begun = threading.Event()
    once = threading.Lock()  # the first thread takes it, and never gives it back

    def on_piece(answer: Answer) -> None:
        has_begun.set()
        if _is_under_way(answer, long["max_tokens"]) and once.acquire(blocking=False):
            midway()

    pool = ThreadPoolExecutor(len(questions))
    try:
        first = pool.submit(client.stream, long, on_piece)
        first.add_done_callback(lambda _: has_begun.set())
        has_begun.wait()
        others = pool.map(lambda question: client.stream(question, on_piece), short)
        return [*others, first.result()]
    finally:
        pool.shutdown(wait=False)  # after Ctrl-C, the streams end with their server


def _is_under_way(answer: Answer, length: int) -> bool:
    if answer.tokens:
        return len(answer.tokens) >= length // 4
    # Without log-probabilities, the tokens cannot be counted.
    return len(answer.pieces) >= _ENOUGH_PIECES // 4
