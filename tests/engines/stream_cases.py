"""Streamed requests, each with a feature that a cut could break, and what must show in it.

The chat template passes text through, and the small model copies what it has seen three times.
"""

from dataclasses import dataclass, field

from harness.engines import NAME
from harness.servers import ROOT

_TEMPLATE = "--chat-template", ROOT / "tests/support/raw_chat.jinja"
FLAGS = {
    "vllm": (
        *_TEMPLATE,
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--reasoning-parser", "olmo3", "--enable-prompt-tokens-details"),
    ),
    "sglang": (
        *_TEMPLATE,
        *("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"),
        *("--grammar-backend", "llguidance", "--enable-cache-report"),
        "--enable-response-store",
    ),
}

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
COUNTING = "one two three four five six seven eight nine ten " * 3
# vLLM's blocks hold 128 tokens on a CPU, so the first block of this request ends in its output.
NEARLY_A_BLOCK = list(range(7000, 7125))
_FACES = "🦜🧭 " * 4
_CALL = '<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n</tool_call>'
_THOUGHT = "<think>\nLook it up.\n</think>\n"
# With "></" as one token, vLLM does not take the examples for the end of the reasoning.
_HIDDEN_THOUGHT = "<think>\n<b>Look</b></think>\nIt rains.\n"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rio de Janeiro"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
_TOOL = {"name": "sky", "parameters": {"properties": {"city": {"type": "string"}}}}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
JSON_PROMPT = "<think>\nYes.\n</think>"
GREEDY = {"model": NAME, "temperature": 0, "stream": True}
_WITH_USAGE = GREEDY | {"max_tokens": 10, "stream_options": {"include_usage": True}}


@dataclass
class Case:
    path: str
    body: dict
    shows: dict = field(default_factory=dict)  # a field's name, and a part of its value
    only: str | None = None


def _complete(prompt, shows=None, **extra):
    return Case(COMPLETIONS, _WITH_USAGE | {"prompt": prompt, **extra}, shows or {})


def user(text):
    return [{"role": "user", "content": text}]


def _chat(text, shows=None, **extra):
    return Case(CHAT, _WITH_USAGE | {"messages": user(text), **extra}, shows or {})


CASES = {
    "half a character": _complete(_FACES, {"text": "🧭"}, logprobs=2),
    "echo": _complete("The capital of France is", {"text": "France"}, echo=True, logprobs=1),
    "a stop string": _complete(
        COUNTING + "one", {"finish_reason": "stop"}, stop=["three fox", "five six seven"]
    ),
    "min_tokens and a penalty": _complete(
        COUNTING + "one",
        {"finish_reason": "stop"},
        min_tokens=5,
        logit_bias={"2": 100},  # the end of the text
        frequency_penalty=0.5,
        logprobs=1,
    ),
    "prompts that end apart": _complete([COUNTING + "one", COUNTING + "six"], stop=["nine"]),
    "its own output in the prefix cache": _complete(NEARLY_A_BLOCK, logprobs=1, ignore_eos=True),
    "equal choices in the prefix cache": _complete(
        NEARLY_A_BLOCK[1:], n=2, temperature=1.0, top_k=1, ignore_eos=True
    ),
    "chat with log-probabilities": _chat(
        _FACES, {"role": "assistant"}, logprobs=True, top_logprobs=2
    ),
    "reasoning": _chat(
        _HIDDEN_THOUGHT * 3 + "<think>\n",
        {"reasoning(_content)?": "Look", "content": "It rains"},
        max_tokens=14,
    ),
    "a tool call": _chat(
        (_THOUGHT + _CALL + "\n\n") * 3 + "<think>\n",
        {"arguments": "Oslo", "finish_reason": "tool_calls"},
        stop="\n\n",
        tools=[{"type": "function", "function": _TOOL}],
        max_tokens=48,
    ),
    "a grammar": _chat(
        f"{JSON_PROMPT}\n" * 3 + "<think>\n",
        {"content": '"warm"', "finish_reason": "stop"},
        response_format=JSON_FORMAT,
        max_tokens=40,
    ),
    # A stored one keeps its id, so that its cuts could not run side by side.
    "responses": Case(
        "/v1/responses",
        GREEDY | {"input": COUNTING + "one", "max_output_tokens": 8, "store": False},
    ),
    "messages": Case("/v1/messages", GREEDY | {"messages": user(COUNTING), "max_tokens": 8}),
    "generate": Case(
        "/generate",
        {
            "text": [_FACES, COUNTING + "one"],
            "sampling_params": {"temperature": 0, "max_new_tokens": 8, "stop": "four"},
            "stream": True,
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 2,
            "token_ids_logprob": [5, 6],
        },
        {"text": "🧭"},
        only="sglang",
    ),
}
