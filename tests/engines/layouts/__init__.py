"""Data and pipeline parallelism, several API servers, pooling models and KV events."""
