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


def write_dense(directory, **sizes):
    _save(transformers.LlamaConfig(**_SIZES | sizes), directory)


def write_windowed(directory):
    layers = ["sliding_attention", "full_attention"]
    config = transformers.Gemma2Config(**_SIZES, head_dim=64, sliding_window=24, layer_types=layers)
    _save(config, directory)
