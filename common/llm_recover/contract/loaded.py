"""Digests of what an engine really loaded. They show a difference that pinning did not prevent."""

from collections.abc import Mapping
from typing import Any

import msgspec
import xxhash

_SAMPLE = "A tokenizer's sample: 12,345.6 naïve 東京 🙂\n\tdef f(x):  return x"


def digests(parts: Mapping[str, object]) -> dict[str, str]:
    """Of JSON-like values, by the name that a message gives each."""
    encode = msgspec.json.Encoder(order="deterministic", enc_hook=str).encode
    return {name: xxhash.xxh3_64_hexdigest(encode(part)) for name, part in parts.items()}


def differing(first: Mapping[str, str], later: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*first, *later} if first.get(name) != later.get(name))


def describe_tokenizer(tokenizer: Any) -> object:
    """For one of transformers' or of another library's, or none."""
    if tokenizer is None:
        return None
    # The fields before this one say how the last call padded and truncated.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str().partition('"added_tokens"')[2] if backend else None
    return [rules, tokenizer.encode(_SAMPLE), tokenizer.eos_token_id]
