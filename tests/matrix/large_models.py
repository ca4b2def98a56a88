"""Tiny seeded checkpoints of the architectures that people serve on several GPUs.

Tensors have the names of the published checkpoints, and heads their real sizes, because the
engines choose their kernels by those.
"""

import json

import torch
from safetensors.torch import save_file

from harness.checkpoints import copy_tokenizer
from tests.matrix.checkpoints import block_fp8, nvfp4

_VOCABULARY, _HIDDEN, _INTERMEDIATE, _EXPERTS = 49152, 512, 256, 8
_COMMON = {
    "vocab_size": _VOCABULARY,
    "hidden_size": _HIDDEN,
    "intermediate_size": _INTERMEDIATE,
    "moe_intermediate_size": _INTERMEDIATE,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}


def _unquantised(rows, columns):
    return {"weight": (0.05 * torch.randn(rows, columns)).bfloat16()}


class _Tensors(dict):
    def __init__(self):
        torch.manual_seed(0)

    def linear(self, name, rows, columns, form=_unquantised):
        self.update({f"{name}.{part}": tensor for part, tensor in form(rows, columns).items()})

    def plain(self, name, *shape, dtype=torch.bfloat16):
        self[name] = (0.5 + torch.rand(shape)).to(dtype)

    def norms(self, prefix, size, *names):
        for name in names:
            self.plain(f"{prefix}{name}.weight", size)

    def mlp(self, prefix, form, names=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = names
        self.linear(f"{prefix}.{gate}", _INTERMEDIATE, _HIDDEN, form)
        self.linear(f"{prefix}.{up}", _INTERMEDIATE, _HIDDEN, form)
        self.linear(f"{prefix}.{down}", _HIDDEN, _INTERMEDIATE, form)

    def save(self, directory, config):
        directory.mkdir(parents=True, exist_ok=True)
        save_file(self, directory / "model.safetensors")
        index = {"weight_map": dict.fromkeys(self, "model.safetensors")}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
        (directory / "config.json").write_text(json.dumps(_COMMON | config))
        copy_tokenizer(directory)


def _modelopt(*ignored):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    return settings | {"ignore": ["lm_head", *ignored]}


def write_qwen3_next(directory, precision):
    """Three layers of gated delta nets, and one of attention. NVFP4 spares attention and MTP."""
    tensors, is_fp8 = _Tensors(), precision == "fp8"
    dense, experts = (block_fp8, block_fp8) if is_fp8 else (_unquantised, nvfp4)
    layers = [f"model.layers.{number}" for number in range(4)]
    for layer in layers[:3]:
        _add_delta_net(tensors, f"{layer}.linear_attn", dense)
    for layer in (layers[3], "mtp.layers.0"):
        tensors.linear(f"{layer}.self_attn.q_proj", 2 * 4 * 256, _HIDDEN, dense)
        tensors.linear(f"{layer}.self_attn.k_proj", 2 * 256, _HIDDEN, dense)
        tensors.linear(f"{layer}.self_attn.v_proj", 2 * 256, _HIDDEN, dense)
        tensors.linear(f"{layer}.self_attn.o_proj", _HIDDEN, 4 * 256, dense)
        tensors.norms(f"{layer}.self_attn.", 256, "q_norm", "k_norm")
    for layer in (*layers, "mtp.layers.0"):
        form = experts if layer in layers else dense
        tensors.norms(f"{layer}.", _HIDDEN, "input_layernorm", "post_attention_layernorm")
        tensors.linear(f"{layer}.mlp.gate", _EXPERTS, _HIDDEN)
        tensors.linear(f"{layer}.mlp.shared_expert_gate", 1, _HIDDEN)
        tensors.mlp(f"{layer}.mlp.shared_expert", form)
        for expert in range(_EXPERTS):
            tensors.mlp(f"{layer}.mlp.experts.{expert}", form)
    tensors.norms("mtp.", _HIDDEN, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors.linear("mtp.fc", _HIDDEN, 2 * _HIDDEN)
    _add_ends(tensors)
    small = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_ba")
    spared = [f"{layer}.{name}" for layer in (*layers, "mtp.layers.0") for name in small]
    fp8 = _BLOCK_FP8 | {"modules_to_not_convert": ["lm_head", "mtp.fc", *spared]}
    config = {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "num_experts": _EXPERTS,
        "shared_expert_intermediate_size": _INTERMEDIATE,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "quantization_config": fp8 if is_fp8 else _modelopt("*_attn*", "mtp*", *spared),
    }
    tensors.save(directory, config)


def _add_delta_net(tensors, prefix, form):
    keys, values = 4 * 128, 8 * 128
    tensors.linear(f"{prefix}.in_proj_qkvz", 2 * keys + 2 * values, _HIDDEN, form)
    tensors.linear(f"{prefix}.in_proj_ba", 2 * 8, _HIDDEN)
    tensors.linear(f"{prefix}.out_proj", _HIDDEN, values, form)
    tensors.plain(f"{prefix}.conv1d.weight", 2 * keys + values, 1, 4)
    tensors.plain(f"{prefix}.A_log", 8)
    tensors.plain(f"{prefix}.dt_bias", 8)
    tensors.plain(f"{prefix}.norm.weight", 128)


def _add_ends(tensors):
    tensors.linear("model.embed_tokens", _VOCABULARY, _HIDDEN)
    tensors.linear("lm_head", _VOCABULARY, _HIDDEN)
    tensors.plain("model.norm.weight", _HIDDEN)


def write_glm(directory, precision):
    """GLM-5.2: a dense layer, and two of experts, the last with the index of the one before."""
    tensors, is_fp8 = _Tensors(), precision == "fp8"
    dense, experts = (block_fp8, block_fp8) if is_fp8 else (_unquantised, nvfp4)
    heads, rank, mtp = 16, 512, "model.layers.3"
    layers = [f"model.layers.{number}" for number in range(4)]
    for layer in layers:
        attention = f"{layer}.self_attn"
        tensors.norms(f"{layer}.", _HIDDEN, "input_layernorm", "post_attention_layernorm")
        tensors.norms(f"{attention}.", rank, "q_a_layernorm", "kv_a_layernorm")
        tensors.linear(f"{attention}.q_a_proj", rank, _HIDDEN, dense)
        tensors.linear(f"{attention}.q_b_proj", heads * (192 + 64), rank, dense)
        tensors.linear(f"{attention}.kv_a_proj_with_mqa", rank + 64, _HIDDEN, dense)
        tensors.linear(f"{attention}.kv_b_proj", heads * (192 + 256), rank, dense)
        tensors.linear(f"{attention}.o_proj", _HIDDEN, heads * 256, dense)
        if layer != layers[2]:
            tensors.linear(f"{attention}.indexer.wq_b", 32 * 128, rank, dense)
            tensors.linear(f"{attention}.indexer.wk", 128, _HIDDEN, dense)
            tensors.linear(f"{attention}.indexer.weights_proj", 32, _HIDDEN)
            tensors.plain(f"{attention}.indexer.k_norm.weight", 128)
            tensors.plain(f"{attention}.indexer.k_norm.bias", 128)
    tensors.mlp(f"{layers[0]}.mlp", experts)
    for layer in layers[1:]:
        tensors.linear(f"{layer}.mlp.gate", _EXPERTS, _HIDDEN)
        tensors.plain(f"{layer}.mlp.gate.e_score_correction_bias", _EXPERTS, dtype=torch.float32)
        tensors.mlp(f"{layer}.mlp.shared_experts", dense)
        for expert in range(_EXPERTS):
            tensors.mlp(f"{layer}.mlp.experts.{expert}", dense if layer == mtp else experts)
    tensors.norms(f"{mtp}.", _HIDDEN, "enorm", "hnorm", "shared_head.norm")
    tensors.linear(f"{mtp}.eh_proj", _HIDDEN, 2 * _HIDDEN)
    _add_ends(tensors)
    spared = [f"{layer}.self_attn*" for layer in layers]
    spared += [f"{layer}.mlp.shared_experts*" for layer in layers] + [f"{mtp}*"]
    config = {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": rank,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_topk_pattern": "FFS",
        "indexer_rope_interleave": True,
        "rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        "n_routed_experts": _EXPERTS,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "quantization_config": _BLOCK_FP8 if is_fp8 else _modelopt(*spared),
    }
    tensors.save(directory, config)


def _deepseek_fp8(scale_dtype):
    def form(rows, columns):
        weight, scales = block_fp8(rows, columns).values()
        powers_of_two = 2.0 ** torch.randint(-7, -3, scales.shape)
        return {"weight": weight, "scale": powers_of_two.to(scale_dtype)}

    return form


def write_deepseek_v4(directory, precision):
    """A layer with each kind of compression. The first routes by a hash of the token."""
    tensors, is_fp8 = _Tensors(), precision == "fp8"
    dense = _deepseek_fp8(torch.float32 if is_fp8 else torch.float8_e8m0fnu)
    ratios = {"layers.0": 0, "layers.1": 4, "layers.2": 128}
    for layer, ratio in ratios.items():
        _add_compressed_attention(tensors, f"{layer}.attn", ratio, dense)
        tensors.norms(f"{layer}.", _HIDDEN, "attn_norm", "ffn_norm")
        _add_hyper_connection(tensors, f"{layer}.hc_attn", 24, 3)
        _add_hyper_connection(tensors, f"{layer}.hc_ffn", 24, 3)
        tensors.linear(f"{layer}.ffn.gate", _EXPERTS, _HIDDEN)
        if ratio:
            tensors.plain(f"{layer}.ffn.gate.bias", _EXPERTS, dtype=torch.float32)
        else:
            tensors[f"{layer}.ffn.gate.tid2eid"] = torch.randint(_EXPERTS, (_VOCABULARY, 2))
        names = "w1", "w3", "w2"
        tensors.mlp(f"{layer}.ffn.shared_experts", dense, names)
        for expert in range(_EXPERTS):
            tensors.mlp(f"{layer}.ffn.experts.{expert}", dense if is_fp8 else nvfp4, names)
    tensors.linear("embed", _VOCABULARY, _HIDDEN)
    tensors.linear("head", _VOCABULARY, _HIDDEN)
    tensors.plain("norm.weight", _HIDDEN)
    _add_hyper_connection(tensors, "hc_head", 4, 1)
    mixed = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
    config = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "expert_dtype": "fp8" if is_fp8 else "fp4",
        "num_hidden_layers": 3,
        "num_hash_layers": 1,
        "compress_ratios": [*ratios.values(), 0],
        "num_attention_heads": 16,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 2,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 2,
            "original_max_position_embeddings": 512,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        "n_routed_experts": _EXPERTS,
        "n_shared_experts": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "quantization_config": _BLOCK_FP8 | {"scale_fmt": "ue8m0"} | ({} if is_fp8 else mixed),
    }
    tensors.save(directory, config)


def _add_compressed_attention(tensors, prefix, ratio, form):
    tensors.linear(f"{prefix}.wq_a", 1024, _HIDDEN, form)
    tensors.linear(f"{prefix}.wq_b", 16 * 512, 1024, form)
    tensors.linear(f"{prefix}.wkv", 512, _HIDDEN, form)
    tensors.linear(f"{prefix}.wo_a", 2 * 1024, 16 * 512 // 2, form)
    tensors.linear(f"{prefix}.wo_b", _HIDDEN, 2 * 1024, form)
    tensors.plain(f"{prefix}.q_norm.weight", 1024)
    tensors.plain(f"{prefix}.kv_norm.weight", 512)
    tensors.plain(f"{prefix}.attn_sink", 16, dtype=torch.float32)
    if ratio:
        _add_compressor(tensors, f"{prefix}.compressor", ratio, 512)
    if ratio == 4:
        _add_compressor(tensors, f"{prefix}.indexer.compressor", ratio, 128)
        tensors.linear(f"{prefix}.indexer.wq_b", 64 * 128, 1024, form)
        tensors.linear(f"{prefix}.indexer.weights_proj", 64, _HIDDEN)


def _add_compressor(tensors, prefix, ratio, head):
    width = 2 * head if ratio == 4 else head  # its windows overlap
    tensors.plain(f"{prefix}.ape", ratio, width, dtype=torch.float32)
    tensors.linear(f"{prefix}.wkv", width, _HIDDEN)
    tensors.linear(f"{prefix}.wgate", width, _HIDDEN)
    tensors.plain(f"{prefix}.norm.weight", head)


def _add_hyper_connection(tensors, prefix, mixes, scales):
    tensors.plain(f"{prefix}_fn", mixes, 4 * _HIDDEN, dtype=torch.float32)
    tensors.plain(f"{prefix}_base", mixes, dtype=torch.float32)
    tensors.plain(f"{prefix}_scale", scales, dtype=torch.float32)
