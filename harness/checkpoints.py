"""Seeded checkpoints, with the test model's tokenizer."""

import json
import shutil

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from harness.engines import model_path
from harness.faults import digest

_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_PATTERN_LENGTH = 1_000_003  # a prime, so that no two tensors or rows repeat each other


def copy_tokenizer(directory):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_path() / name, directory / name)


def write_moe(directory):
    config = transformers.Qwen3MoeConfig(
        vocab_size=49152,
        hidden_size=128,
        intermediate_size=256,
        moe_intermediate_size=128,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=1024,
        initializer_range=0.2,  # so that a wrong expert changes the output
    )
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(directory)
    copy_tokenizer(directory)
    return directory


def write_llama(directory, seed=0, layers=2, hidden=128, intermediate=256, context=1024):
    """Returns the weights' size in bytes. A large one is quick: it tiles one random pattern."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=49152,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=2,
        max_position_embeddings=context,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    config.save_pretrained(directory)
    copy_tokenizer(directory)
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


def write_adapter(directory, seed=0, base=None):
    """A LoRA adapter, by default for the test model, strong enough to change its answers."""
    model = transformers.AutoConfig.from_pretrained(base or model_path())
    rank = 8
    generator = torch.Generator().manual_seed(seed)
    kv_size = model.hidden_size // model.num_attention_heads * model.num_key_value_heads
    outputs = {"q_proj": model.hidden_size, "k_proj": kv_size, "v_proj": kv_size}
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{part}.weight": shape
        for layer in range(model.num_hidden_layers)
        for name, size in outputs.items()
        for part, shape in (("A", (rank, model.hidden_size)), ("B", (size, rank)))
    }
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {n: 0.06 * torch.randn(shape, generator=generator) for n, shape in shapes.items()}
    save_file(tensors, directory / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [*outputs]}
    (directory / "adapter_config.json").write_text(json.dumps(settings))
    return directory


def checkpoint_sizes(model):
    with safe_open(model / "model.safetensors", "pt") as file:
        names = file.keys()
        return [file.get_tensor(name).nbytes for name in names]


def assert_checkpoint_is_mapped_read_only(parameters, mappings, model):
    """`parameters` come from `faults.describe_parameters`, `mappings` from the simulated GPU."""
    read_only = [mapping for mapping in mappings if mapping.access == "read"]
    assert sum(size for _, size, _ in parameters.values()) == sum(checkpoint_sizes(model))
    with safe_open(model / "model.safetensors", "pt") as file:
        for name, (address, size, found) in parameters.items():
            layer = name.split(".")[-2]
            parts = [name.replace(layer, part) for part in _FUSED.get(layer, [layer])]
            assert found == digest(map(file.get_tensor, parts)), name
            assert any(0 <= address - m.address <= m.size - size for m in read_only), name
