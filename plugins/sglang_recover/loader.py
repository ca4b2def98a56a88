"""Loads the model through GMS: the first engine publishes it, and the others attach."""

from collections.abc import Callable
from importlib import metadata
from typing import Any

import msgspec
import torch
from sglang.srt.model_loader import loader as stock
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_model
from sglang.srt.weight_cache.config import build_load_spec
from sglang.srt.weight_cache.protocol import is_ipc_quant_supported, resolve_cache_quantization

from llm_recover.engine import launch
from llm_recover.engine.weights import Checkpoint, RankWeights


def describe_checkpoint(loader: Any, model: Any, device: torch.device) -> Checkpoint:
    quantisation, settings = resolve_cache_quantization(model)
    launch.refuse(
        (not model.is_generation, f"the model {model.model_path}", launch.NEEDS_DECODER),
        (
            not is_ipc_quant_supported(quantisation, settings),
            f"the quantisation {quantisation}",
            "no shadow could attach to its weights",
        ),
    )
    layout = msgspec.to_builtins(build_load_spec(model, checkpoint_id="-", device=device))
    facts = {
        "engine": f"sglang {metadata.version('sglang')}, torch {torch.__version__}",
        "layout": layout,
        "loader": [str(loader.load_config.load_format), get_model().model_loader_extra_config],
        "kernels": [get_exec().kernel.attention_backend, get_model().kv_cache_dtype],
        "context": model.context_len,
    }
    return Checkpoint(f"sglang {model.model_path}", facts, lambda: _find_files(loader, model))


def skip_weight_files(original: object, model: Any) -> str:
    return ""  # `_find_files` covers them


def _find_files(loader: Any, model: Any) -> list[str]:
    if type(loader) is not stock.DefaultModelLoader:
        return []
    files = loader._prepare_weights(model.model_path, model.revision, True, verify_checksum=False)
    return list(files[1])


def load(weights: RankWeights, loader: Any, model_config: Any, from_disk: Callable[[], Any]) -> Any:
    if weights.shared.is_writer:
        with weights.shared.loading():
            model = from_disk()
        weights.publish(model, {})
        return model
    quantisation = stock._get_quantization_config(model_config, loader.load_config)
    with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        model = stock._initialize_model(model_config, loader.load_config, quantisation)
    weights.shared.attach(model)
    loader.preloaded_weights_bytes = weights.shared.nbytes
    return model.eval()
