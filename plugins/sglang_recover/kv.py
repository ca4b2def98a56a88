"""SGLang's KV pool in parkable memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_schedule
from torch.overrides import TorchFunctionMode

from llm_recover.engine import launch
from llm_recover.engine.kv import ParkableKv

# Before promotion a shadow takes only prompts up to this length. Slots are handed out in order,
# so that its warm-up requests and its canary stay within the probe.
PROBE_PROMPT_TOKENS = 256
_PROBE_REQUESTS = 4
# Of recurrent state, of which a request takes up to five slots when prefixes are cached.
PROBE_STATE_SLOTS = 16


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
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") == "zeros":
            like = function(*args, **{**kwargs, "device": "meta"})
            if like.numel() and like.dim() > 1:  # the others are counters
                return self._allocate(like)
        return function(*args, **kwargs)

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        return self._kv.allocate(like.nbytes).view(like.dtype).view(like.shape)


class AllocateStateIn(AllocateIn):
    """For `[layer, slot, ...]` tensors, which their pool uses before it is complete."""

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        state = super()._allocate(like)
        self._kv.add_to_probe(state.unbind(), 1 + PROBE_STATE_SLOTS, of=state.shape[1])
        self._kv.back_probe()
        return state


def back_probe_of(pool: Any, kv: ParkableKv) -> None:
    """Of a new attention or MLA pool, whose tensors' first dimension runs over slots or pages."""
    is_mla = isinstance(pool, MLATokenToKVPool)
    layers = pool.kv_buffer if is_mla else [*pool.k_buffer, *pool.v_buffer]
    kv.add_to_probe(layers, probe_tokens(), of=pool.size)
    kv.back_probe()


def require_parkable(pool: Any, parkable: list[Any]) -> None:
    if type(pool) is SWAKVPool:
        parts = [pool.full_kv_pool, pool.swa_kv_pool]
    else:
        parts = [pool.full_kv_pool if type(pool) is HybridLinearKVPool else pool]
    for part in parts:
        launch.refuse(
            (
                type(part) not in (MHATokenToKVPool, MLATokenToKVPool) or part not in parkable,
                f"this model and --kv-cache-dtype, for which SGLang builds a {type(part).__name__}",
                "only plain, sliding-window and MLA caches and recurrent state can be parked",
            )
        )
