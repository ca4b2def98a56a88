"""The probe: the first KV blocks, which alone have pages while a shadow proves itself."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from llm_recover.errors import RecoverError
from vllm_recover.hooks import wrap

# Enough for the warm-up requests and the canary.
WARM_UP_TOKENS = 512


def count_blocks(groups: Sequence[Any], config: Any) -> int:
    """For one request of `WARM_UP_TOKENS` and its drafts, by each group's own account."""
    short = copy.copy(config)
    short.model_config = copy.copy(config.model_config)
    short.model_config.max_model_len = WARM_UP_TOKENS + config.num_lookahead_tokens
    per_request = sum(group.max_allocated_blocks_per_request(short) for group in groups)
    spare = len(groups)  # a partly filled block is copied before it is extended
    null_block = 1
    return int(per_request + spare + null_block)


class Probe:
    """Keeps a scheduler's block manager to the first `blocks`, until `leave`."""

    def __init__(self, manager: Any, blocks: int) -> None:
        self._manager = manager
        self._free = manager.block_pool.free_block_queue
        self._withheld = [b for b in self._free.get_all_free_blocks() if b.block_id >= blocks]
        for block in self._withheld:
            self._free.remove(block)
        self._usable_blocks = self._free.num_free_blocks
        wrap(manager, "allocate_slots", self._allocate_or_fail)

    def leave(self) -> None:
        del self._manager.allocate_slots
        self._free.append_n(self._withheld)

    def _allocate_or_fail(
        self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The scheduler would let a request wait for blocks that nobody is going to free."""
        blocks = original(request, *args, **kwargs)
        if blocks is None and self._free.num_free_blocks == self._usable_blocks:
            raise RecoverError(
                f"a warm-up request of {request.num_tokens} tokens does not fit in the "
                f"{self._usable_blocks} KV blocks that a shadow has before its promotion"
            )
        return blocks
