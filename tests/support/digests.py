"""Compares tensors across processes."""

import torch
import xxhash


def digest(tensors):
    """Of the bytes of CPU tensors, one after another."""
    hasher = xxhash.xxh3_64()
    for tensor in tensors:
        hasher.update(tensor.contiguous().view(torch.uint8).numpy())
    return hasher.hexdigest()
