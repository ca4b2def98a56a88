"""Models so small that a step takes milliseconds."""

import torch
import transformers

VOCABULARY = 512

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # so that one wrong key changes the log-probabilities
}


def _save(config, directory):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)


def write_dense(directory):
    _save(transformers.LlamaConfig(**_SIZES), directory)


def write_windowed(directory):
    config = transformers.Gemma2Config(**_SIZES, head_dim=64, sliding_window=24)
    config.hidden_act = config.hidden_activation  # as SGLang reads it
    config.final_logit_softcapping = None  # it needs Triton
    _save(config, directory)


def write_mla(directory):
    ranks = {"q_lora_rank": 32, "kv_lora_rank": 64}
    heads = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    config = transformers.DeepseekV2Config(**_SIZES, **ranks, **heads, first_k_dense_replace=2)
    config.moe_layer_freq = 1
    scaling = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    config.rope_parameters = config.rope_parameters | scaling  # SGLang needs it on a CPU
    _save(config, directory)


def write_hybrid(directory):
    heads = {"head_dim": 64, "mamba_n_heads": 2, "mamba_d_head": 64}
    state = {"mamba_d_ssm": 128, "mamba_d_state": 16, "mamba_chunk_size": 16}
    _save(transformers.FalconH1Config(**_SIZES, **heads, **state), directory)
