"""The settings with which a scheduler keeps nothing, whatever its pools are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule

from sglang_recover import connections
from sglang_recover.rank import kv
from sglang_recover.rank.kept_kv.layout import Layout
from sglang_recover.rank.kept_kv.rows import POSITION_MASK

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

# With these, all that the draft model remembers lies in the target's slots.
_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


def obstacle(scheduler: Scheduler, layout: Layout) -> str | None:
    tree: UnifiedRadixCache = scheduler.tree_cache
    if type(tree) is not UnifiedRadixCache:
        return f"SGLang's {type(tree).__name__} is not kept"
    features = get_exec().features
    algorithm = scheduler.spec_algorithm.name
    rows = [
        (kv.has_tensors_elsewhere(), "its attention backend has a part of the cache to itself"),
        (connections.is_disaggregated(), "prefill and decode are on separate servers"),
        (connections.has_host_pool(), "a host pool copies into its slots"),
        (connections.has_lmcache(), "LMCache copies into its slots"),
        (scheduler.model_config.is_encoder_decoder, "the model has an encoder's cache too"),
        (algorithm not in _SPECULATION, f"the drafts of {algorithm} are not kept"),
        (
            get_parallel().attn_cp_size > 1 or get_parallel().dcp_size > 1,
            "its ranks divide the context between them",
        ),
        (
            get_parallel().pp_size > 1 and len(layout.pools) > 1,
            "its pipeline's stages have windows or recurrent states",
        ),
        (len(tree.window_slots()) > 1, "the model has several sliding windows"),
        (scheduler.model_config.context_len > POSITION_MASK, "its context is too long"),
        (tree.request_mamba_only, "its radix cache holds no recurrent states"),
        (
            features.enable_return_routed_experts
            or features.enable_return_indexer_topk
            or scheduler.kv_weight_version_tracker,
            "SGLang records more than keys and values for each slot",
        ),
    ]
    if tree.disable:
        rows += _without_radix_cache(layout)
    return next((reason for applies, reason in rows if applies), None)


def _without_radix_cache(layout: Layout) -> list[tuple[object, str]]:
    """A resumed request goes on like the next chunk of a prefill, which must be possible."""
    in_chunks = (get_schedule().chunked_prefill_size or 0) > 0
    return [
        (not get_memory().disable_radix_cache, "SGLang has no radix cache for this model"),
        (len(layout.pools) > 1, "windows and recurrent states need the radix cache"),
        (not in_chunks, "both the radix cache and chunked prefill are off"),
        (
            get_exec().deterministic.enable_deterministic_inference,
            "deterministic inference without the radix cache computes each prompt whole",
        ),
    ]
