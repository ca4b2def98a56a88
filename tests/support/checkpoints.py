"""Seeded Llama checkpoints of any size, with the test model's tokenizer."""

import shutil

import torch
import transformers
from safetensors.torch import save_file

from tests.support.engines import model_path

_PATTERN_LENGTH = 1_000_003  # a prime, so that no two tensors or rows repeat each other


def write_llama(directory, seed=0, layers=2, hidden=128, intermediate=256):
    """Returns the weights' size in bytes. A large one is quick: it tiles one random pattern."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=49152,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    config.save_pretrained(directory)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_path() / name, directory / name)
    with torch.device("meta"):
        shapes = {n: p.shape for n, p in transformers.LlamaForCausalLM(config).named_parameters()}
    generator = torch.Generator().manual_seed(seed)
    pattern = (0.2 * torch.randn(_PATTERN_LENGTH, generator=generator)).bfloat16()
    tensors = {
        name: pattern.roll(101 * index).repeat(shape.numel() // len(pattern) + 1)[: shape.numel()]
        for index, (name, shape) in enumerate(shapes.items())
    }
    save_file({n: t.view(shapes[n]) for n, t in tensors.items()}, directory / "model.safetensors")
    return sum(tensor.nbytes for tensor in tensors.values())
