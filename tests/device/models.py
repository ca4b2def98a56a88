"""Seeded models for the library's tests, and the processes that those tests start."""

import os
import signal
import sys
import threading

import torch
from torch import nn

from llm_recover.pytorch import ParkableBuffer, SharedWeights

MIB = 1 << 20


def random_bytes(size, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator, device="cpu")


def parameter(size, seed, device):
    return nn.Parameter(random_bytes(size, seed).to(device), requires_grad=False)


class Awkward(nn.Module):
    """Has every way of holding a tensor that sharing must keep."""

    def __init__(self, device):
        super().__init__()
        self.large = parameter(12 * MIB, 1, device)
        self.embedding = parameter(4096, 2, device)
        self.head = nn.Module()
        self.head.weight = self.embedding
        self.transposed = self.embedding.data.view(64, 64)[8:].t()
        self.scale = nn.Parameter(torch.tensor(0.5).to(device), requires_grad=False)
        self.empty = parameter(0, 0, device)
        self.register_buffer("workspace", random_bytes(512, 3).to(device), persistent=False)
        self.on_host = torch.tensor([7.0]).to("meta" if device == "meta" else "cpu")
        thread = threading.Thread(  # a pool routes only its own thread's allocations
            target=lambda: setattr(self, "threaded", parameter(2 * MIB, 4, device))
        )
        thread.start()
        thread.join()


class Fused(nn.Module):
    """Keeps addresses for a kernel, as a fused all-reduce does."""

    def __init__(self, device, peer):
        """Its flags and tables are on the device of `peer`, even when it is built on "meta"."""
        super().__init__()
        self.weight = parameter(4096, 1, device)
        self.flags = torch.zeros(64, dtype=torch.uint8, device=peer.device)
        self.register_buffer("own_table", table_of(peer.device, self.flags, peer))
        self.weight_table = table_of(device, self.weight.data[512:], self.flags)
        self.flags_address = self.flags.data_ptr()

    def assert_points_at(self, peer):
        flags = self.flags.data_ptr()
        assert self.flags_address == flags
        assert self.own_table.tolist() == [flags, peer.data_ptr()]
        assert self.weight_table.tolist() == [self.weight.data_ptr() + 512, flags]


def table_of(device, *tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device="cpu").to(device)


def load_and_repack(before, after, device):
    """Ten layers, whose weights change their size one after another. Sizes are in MiB."""

    def new(size):
        return nn.Parameter(torch.empty(size * MIB, dtype=torch.uint8, device=device), False)

    model = nn.ParameterList([new(before) for _ in range(10)])
    for layer in range(10):
        model[layer] = new(after)
        torch.cuda.empty_cache()
    return model


def load_wastefully(layers, device):
    """Sizes that round badly, buffers between the weights, and weights inside dead temporaries."""
    model = nn.Module()
    temporary = torch.empty(60 * MIB, dtype=torch.uint8, device=device)
    del temporary
    for layer in range(layers):
        for index, size in enumerate([30 * MIB, 10 * MIB + 4096, 7 * MIB, 700_000, 2048]):
            weight = torch.empty(size, dtype=torch.uint8, device=device)
            weight[:64] = random_bytes(64, layer * 10 + index)
            model.register_parameter(f"w{layer}_{index}", nn.Parameter(weight, False))
        model.register_buffer(f"scale{layer}", torch.zeros((), device=device))
    return model


def publish_and_die(socket, device):
    weights = SharedWeights(socket, {"model": "awkward"}, device)
    with weights.loading():
        model = Awkward(device)
    weights.publish(model, {"note": "from the writer"})
    os.kill(os.getpid(), signal.SIGKILL)


def write_to_weights(socket, device):
    weights = SharedWeights(socket, {"model": "awkward"}, device, want="read")
    model = Awkward("meta")
    weights.attach(model)
    print("attached", flush=True)
    model.large.data.fill_(0)
    model.large.cpu()


def hold_cache(size):
    cache = ParkableBuffer(int(size), "cuda")
    cache.back()
    print("holding", flush=True)
    threading.Event().wait(300)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
