"""What the command has the engine share its KV cache with. The API server and the ranks ask."""

from sglang.srt.runtime_context import get_disagg, get_memory


def is_disaggregated() -> bool:
    """In a scheduler's first loop this is false: `rank.roles` hides the role until it is taken."""
    return bool(get_disagg().disaggregation_mode != "null")


def has_host_pool() -> bool:
    return bool(get_memory().enable_hierarchical_cache)


def has_lmcache() -> bool:
    return bool(get_memory().enable_lmcache)


def has_any() -> bool:
    return has_host_pool() or has_lmcache() or is_disaggregated()
