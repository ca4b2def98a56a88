"""SGLang's KV pool in parkable memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_schedule
from torch.overrides import TorchFunctionMode

from llm_recover.engine import launch
from llm_recover.engine.kv import ParkableKv

# Before promotion a shadow takes only prompts up to this length. Slots are handed out in order,
# so that its warm-up requests and its canary stay within the probe.
PROBE_PROMPT_TOKENS = 256
_PROBE_REQUESTS = 4


def probe_tokens() -> int:
    return _PROBE_REQUESTS * (PROBE_PROMPT_TOKENS + 2 * int(get_schedule().page_size))


class AllocateIn(TorchFunctionMode):
    """Serves `torch.zeros` from addresses without pages, so that a shadow never backs them all."""

    def __init__(self, kv: ParkableKv) -> None:
        super().__init__()
        self._kv = kv

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is not torch.zeros:
            return function(*args, **kwargs)
        kwargs["device"] = "meta"
        like = function(*args, **kwargs)
        return self._kv.allocate(like.nbytes).view(like.dtype).view(like.shape)


def layers_of(pool: Any, kv: ParkableKv) -> list[torch.Tensor]:
    """The pool's tensors, whose first dimension runs over its slots or pages."""
    launch.refuse(
        (
            type(pool) not in (MHATokenToKVPool, MLATokenToKVPool) or not kv.nbytes,
            f"this model and --kv-cache-dtype, for which SGLang builds a {type(pool).__name__}",
            "only a plain attention or MLA cache can be parked",
        )
    )
    return [*pool.kv_buffer] if type(pool) is MLATokenToKVPool else [*pool.k_buffer, *pool.v_buffer]
