"""Tiny seeded checkpoints of each kind. No scale is 1, and no two tensors are alike."""

import json
import math

import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.checkpoints import copy_tokenizer, write_llama
from harness.engines import model_path

_TEXT = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}


def _save(model_class, config, directory):
    torch.manual_seed(0)
    model_class(config).to(torch.bfloat16).save_pretrained(directory)
    copy_tokenizer(directory)


def write_mla(directory):
    config = transformers.DeepseekV2Config(
        **_TEXT,
        q_lora_rank=128,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        moe_intermediate_size=128,
        n_routed_experts=4,
        n_shared_experts=1,
        num_experts_per_tok=2,
        first_k_dense_replace=1,
        n_group=1,
        topk_group=1,
        moe_layer_freq=1,
        scoring_func="softmax",
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 512,
        },
    )
    # With this many heads, what post-processing derives is large enough to be shared.
    config.num_attention_heads = config.num_key_value_heads = 16
    _save(transformers.DeepseekV2ForCausalLM, config, directory)


def write_hybrid(directory):
    config = transformers.FalconH1Config(
        **_TEXT,
        head_dim=64,
        mamba_d_ssm=256,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=64,
        mamba_chunk_size=64,
    )
    _save(transformers.FalconH1ForCausalLM, config, directory)


def write_vision(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path())
    image = "<filename>"  # a special token that nothing else uses
    vision = {"hidden_size": 128, "intermediate_size": 256, "image_size": 56, "patch_size": 14}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_TEXT, architectures=["LlamaForCausalLM"]),
        vision_config=transformers.CLIPVisionConfig(
            **vision, num_hidden_layers=3, num_attention_heads=2
        ),
        image_token_index=tokenizer.convert_tokens_to_ids(image),
        image_seq_length=16,
    )
    _save(transformers.LlavaForConditionalGeneration, config, directory)
    tensors = load_file(directory / "model.safetensors")
    published = {n.replace("vision_tower.", "vision_tower.vision_model."): n for n in tensors}
    save_file(
        {new: tensors[n].clone() for new, n in published.items()}, directory / "model.safetensors"
    )
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        image_token=image,
        num_additional_image_tokens=1,
    ).save_pretrained(directory)


def write_with_draft(directory):
    write_llama(directory)
    write_llama(directory / "draft", seed=1, layers=1)


def _quantised(settings, convert, extra=None):
    """`convert` is given a linear layer's rows and columns, and gives its tensors by name."""

    def write(directory):
        write_llama(directory, hidden=256, intermediate=512)
        torch.manual_seed(0)
        tensors = {}
        for name, tensor in load_file(directory / "model.safetensors").items():
            layer = name.removesuffix(".weight")
            parts = (
                convert(*tensor.shape) if layer.endswith("_proj") else {"weight": tensor.clone()}
            )
            tensors |= {f"{layer}.{part}": value for part, value in parts.items()}
        tensors |= {name: torch.tensor(value) for name, value in (extra or {}).items()}
        save_file(tensors, directory / "model.safetensors")
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(
            json.dumps(config | {"quantization_config": settings})
        )

    return write


def _scales(*shape, dtype=torch.float32):
    return (0.02 + 0.02 * torch.rand(shape)).to(dtype)


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _fp8(rows, columns):
    return {"weight": torch.randn(rows, columns).to(torch.float8_e4m3fn), "weight_scale": _scales()}


def block_fp8(rows, columns):
    scales = _scales(math.ceil(rows / 128), columns // 128)
    return {"weight": _fp8(rows, columns)["weight"], "weight_scale_inv": scales}


def nvfp4(rows, columns):
    return {
        "weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": (1 + torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.03),
        "input_scale": torch.tensor(0.05),
    }


def _awq(rows, columns):
    return {
        "qweight": _words(columns, rows // 8),
        "qzeros": _words(columns // 128, rows // 8),
        "scales": _scales(columns // 128, rows, dtype=torch.float16),
    }


def _gptq(rows, columns):
    groups = torch.arange(columns, dtype=torch.int32) // 128
    return _awq(rows, columns) | {"qweight": _words(columns // 8, rows), "g_idx": groups}


def _int8(rows, columns):
    weight = torch.randint(-127, 128, (rows, columns), dtype=torch.int8)
    return {"weight": weight, "weight_scale": _scales(rows, 1)}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
KV_SCALES = {
    f"model.layers.{layer}.self_attn.{part}_scale": scale + layer / 8
    for layer in range(2)
    for part, scale in (("k_proj.k", 0.25), ("v_proj.v", 0.5))
}

write_fp8 = _quantised(_FP8, _fp8)
write_block_fp8 = _quantised(_FP8 | {"weight_block_size": [128, 128]}, block_fp8)
write_fp8_kv = _quantised(_FP8, _fp8, KV_SCALES)
write_nvfp4 = _quantised(
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
    nvfp4,
)
write_awq = _quantised(
    {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    _awq,
)
write_gptq = _quantised(
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}, _gptq
)
write_int8 = _quantised(
    {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {
            "all": {
                "targets": ["Linear"],
                "weights": _INT8 | {"strategy": "channel"},
                "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
    _int8,
)
