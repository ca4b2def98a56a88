"""Keeps a model's weights in GMS and parks its cache. Run it twice; the second run loads nothing.

Usage, with `gms-server --socket SOCKET` running: python shared_weights.py SOCKET [DEVICE]
"""

import sys

import torch

from llm_recover.pytorch import ParkableBuffer, SharedWeights

socket = sys.argv[1]
if len(sys.argv) > 2:
    device = sys.argv[2]
elif torch.cuda.is_available():
    device = "cuda"
else:
    device = "cpu"


def build() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))


# For a checkpoint on disk, put `files_identity(its_files)` in the identity.
weights = SharedWeights(socket, {"model": "example", "dtype": "float32"}, device, label="example")
if weights.is_writer:
    with weights.loading():
        model = build().to(device)
    weights.publish(model)
else:
    with torch.device("meta"):
        model = build()
    weights.attach(model)

first = model.get_parameter("0.weight")[0, 0].item()  # random, so only sharing makes it repeat
print("published" if weights.is_writer else "attached", weights.nbytes, "bytes, starting", first)

cache = ParkableBuffer(64 * 1024 * 1024, device)
cache.back()
cache.tensor.fill_(1)
cache.park()  # no memory is held, but the address is
cache.back()
print("after parking, the cache holds", cache.tensor[0].item())
