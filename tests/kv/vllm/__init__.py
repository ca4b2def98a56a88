"""The KV cache across the deaths of vLLM's real scheduler."""
