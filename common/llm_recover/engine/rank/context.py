"""Whether a model's tensors and its KV cache can depend on the longest context that is served.

Some choose their encoding of positions by it, such as those with LongRoPE, and others size a table.
"""

from typing import Any

# Neither engine's code for these reads the context. A test checks that.
BLIND_MODELS = ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe")
_FIXED_ENCODINGS = ("default", "linear", "llama3", "yarn")


def as_seen_by(configuration: Any, context: int, has_draft: bool) -> int | None:
    """For the facts of a set of weights. `configuration` is that of transformers."""
    rope = getattr(configuration, "rope_parameters", None) or {}
    has_fixed_encoding = rope.get("rope_type") in _FIXED_ENCODINGS
    is_blind = configuration.model_type in BLIND_MODELS and has_fixed_encoding and not has_draft
    return None if is_blind else context
