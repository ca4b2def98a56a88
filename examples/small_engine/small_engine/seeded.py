"""A Llama of any size with random weights, made on the device. It speaks printable ASCII."""

import random
from collections.abc import Sequence

import torch
from torch import nn
from transformers import LlamaConfig

from small_engine.settings import SettingsError

_ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
_HEAD_WIDTH = 64
_HEADS_PER_KV_HEAD = 4
_WIDTH_STEP = _HEAD_WIDTH * _HEADS_PER_KV_HEAD
# The proportions of the usual models.
_WIDTH_PER_LAYER = 128
_MLP_FACTOR = 3

_CHUNK = 1 << 21  # how many weights are copied at once
# Above 1, attention is sharp enough for the whole context to matter to the next token.
_GAIN = 1.5


class Characters:
    def encode(self, text: str) -> list[int]:
        return [_ALPHABET.index(letter if letter in _ALPHABET else "?") for letter in text]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(_ALPHABET[token] for token in tokens)


def config_of_size(nbytes: int, dtype: torch.dtype, context: int) -> LlamaConfig:
    wanted = nbytes // dtype.itemsize
    width = _WIDTH_STEP
    while _usual_parameters(width + _WIDTH_STEP) <= wanted:
        width += _WIDTH_STEP
    layers = width // _WIDTH_PER_LAYER
    # The MLP takes up what is left.
    per_layer = (wanted - 2 * len(_ALPHABET) * width) // layers
    mlp_parameters = per_layer - _attention_parameters(width)
    mlp_width = mlp_parameters // (3 * width)  # it has three matrices
    mlp_width -= mlp_width % 16
    if mlp_width <= 0:
        raise SettingsError(f"{nbytes} bytes are too few for a model; 2MiB will do")
    shape = {
        "vocab_size": len(_ALPHABET),
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": width // _WIDTH_STEP,
        "max_position_embeddings": context,
    }
    config: LlamaConfig = LlamaConfig.from_dict(shape | {"eos_token_id": None})
    return config


def _attention_parameters(width: int) -> int:
    return 2 * width * width + 2 * width * width // _HEADS_PER_KV_HEAD


def _usual_parameters(width: int) -> int:
    per_layer = _attention_parameters(width) + 3 * _MLP_FACTOR * width * width
    return per_layer * (width // _WIDTH_PER_LAYER)


@torch.no_grad()
def fill(model: nn.Module, width: int, seed: int) -> None:
    """Fill every matrix with chunks from random places in one block of noise.

    The block comes from the CPU's generator, so every device gets the same weights.
    """
    offsets = random.Random(seed)
    generator = torch.Generator().manual_seed(offsets.getrandbits(63))
    first = next(model.parameters())
    noise = torch.randn(2 * _CHUNK, generator=generator) * _GAIN / width**0.5
    noise = noise.to(first.dtype).to(first.device)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # a norm's scale
            parameter.fill_(1)
            continue
        for chunk in parameter.view(-1).split(_CHUNK):
            start = offsets.randrange(_CHUNK)
            chunk.copy_(noise[start : start + len(chunk)])
