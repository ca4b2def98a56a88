"""The static KV cache: one slot of the full context for each request."""

import math
from dataclasses import dataclass

import torch

from small_engine.models import Recipe
from small_engine.settings import SettingsError

# A step's unused rows work in this slot.
IDLE_SLOT = 0
FEWEST_SLOTS = 2  # the idle slot, and one for a request
_DEFAULT_SLOTS = 1 + 16
BLOCK = 16  # a slot's tokens are used again in pieces of this length


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    slots: int
    slot_shape: tuple[int, int, int]  # positions, KV heads, width of a head
    dtype: torch.dtype

    @property
    def slot_bytes(self) -> int:
        return self.layers * 2 * math.prod(self.slot_shape) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def blocks(self) -> int:
        return self.slots * self.slot_shape[0] // BLOCK

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        """`nbytes` of memory as the cache."""
        return memory.view(self.dtype).view(self.layers, 2, self.slots, *self.slot_shape)


def plan_cache(recipe: Recipe, size: int | None) -> CacheLayout:
    config = recipe.config.to_dict()
    head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    positions = math.ceil(recipe.context / BLOCK) * BLOCK
    shape = (positions, config["num_key_value_heads"], head_width)
    default = CacheLayout(config["num_hidden_layers"], _DEFAULT_SLOTS, shape, recipe.dtype)
    if size is None:
        return default
    least = FEWEST_SLOTS * default.slot_bytes
    if size < least:
        raise SettingsError(
            f"--kv-cache-size gives {size} bytes, and this model needs {least}; "
            "raise it, or lower --max-model-len"
        )
    return CacheLayout(default.layers, size // default.slot_bytes, shape, recipe.dtype)
