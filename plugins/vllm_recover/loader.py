"""Loads the model through GMS: the first engine publishes it, and the others attach."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config.utils import normalize_value
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader, register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import build_model_from_processed_weights
from vllm.model_executor.model_loader.weight_cache.protocol import (
    UnsupportedQuantForIPCError,
    WeightCacheKey,
    check_ipc_quant_support,
)
from vllm.model_executor.model_loader.weight_cache.utils import export_model_attrs

from llm_recover.engine.weights import Checkpoint, RankWeights
from llm_recover.errors import UsageError
from llm_recover.units import format_bytes

logger = init_logger("vllm.recover")

_FORMAT = "recover"


def describe_checkpoint(config: Any) -> Checkpoint:
    model, parallel, load = config.model_config, config.parallel_config, config.load_config
    # vLLM's key would read the checkpoint's headers, which every fine-tune shares, and which a
    # shadow must not depend on.
    nameless = copy.copy(model)
    nameless.model, nameless.revision = "", None
    key = WeightCacheKey.from_model_config(
        nameless,
        parallel.tensor_parallel_size,
        get_tensor_model_parallel_rank(),
        cache_config=config.cache_config,
        enable_expert_parallel=parallel.enable_expert_parallel,
        expert_placement_strategy=parallel.expert_placement_strategy,
        kernel_config=config.kernel_config,
    )
    facts = {
        "engine": f"vllm {vllm.__version__}, torch {torch.__version__}",
        "layout": dataclasses.asdict(key),
        "architecture": model.hf_config.to_json_string(),
        "implementation": [model.model_impl, model.convert_type, model.max_model_len],
        "loader": [load.load_format, normalize_value(load.model_loader_extra_config)],
        "kernels": [normalize_value(config.attention_config), envs.compile_factors()],
        "lora": config.lora_config is not None,
    }
    return Checkpoint(f"vllm {model.model}", facts, lambda: _find_files(config))


def _find_files(config: Any) -> list[str]:
    model = config.model_config
    loader = get_model_loader(config.load_config)
    if isinstance(loader, DefaultModelLoader):
        return list(loader._prepare_weights(model.model, None, model.revision, True, None)[1])
    return []


@contextmanager
def loading_through(weights: RankWeights, load_config: Any) -> Iterator[None]:
    """Route the next load, the main model's, through GMS. A draft model then loads privately."""
    users_format = load_config.load_format

    class GmsLoader(BaseModelLoader):
        def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            load_config.load_format = users_format
            load = _publish if weights.shared.is_writer else _attach
            return load(weights, vllm_config, model_config, prefix)

        def download_model(self, model_config: Any) -> None:
            """The user's own loader does, if the weights are needed."""

        def load_weights(self, model: Any, model_config: Any) -> None:
            raise UsageError("weights that are shared through GMS cannot be loaded again")

    register_model_loader(_FORMAT)(GmsLoader)
    load_config.load_format = _FORMAT
    yield
    if load_config.load_format == _FORMAT:
        raise UsageError("this model's runner did not ask for a loader, so it cannot be shared")


def _publish(weights: RankWeights, config: Any, model_config: Any, prefix: str) -> Any:
    with weights.shared.loading():
        model = get_model_loader(config.load_config).load_model(config, model_config, prefix)
    try:
        check_ipc_quant_support(model)
    except UnsupportedQuantForIPCError as error:
        raise UsageError(
            f"recovery cannot be combined with the quantisation {model_config.quantization}, "
            f"because no shadow could attach to its weights: {error}"
        ) from error
    weights.publish(model, export_model_attrs(model))
    logger.info("Published %s of weights to GMS", format_bytes(weights.shared.nbytes))
    return model


def _attach(weights: RankWeights, config: Any, model_config: Any, prefix: str) -> Any:
    tensors: dict[str, torch.Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, (kind, tensor) in weights.shared.tensors().items():
        if kind == "attribute":
            continue
        if (first := first_names.setdefault(id(tensor), name)) == name:
            tensors[name] = tensor
        else:
            aliases[name] = first
    kinds = {name: {"is_param": isinstance(t, torch.nn.Parameter)} for name, t in tensors.items()}
    device = weights.device if weights.device.type == "cuda" else "cpu:0"  # it needs an index
    model = build_model_from_processed_weights(
        config,
        model_config,
        prefix,
        tensors,
        {"tensors": kinds},
        aliases,
        dict(weights.shared.metadata),
        dataclasses.replace(config.load_config, device=str(device)),
    )
    weights.shared.attach(model, keep_built=True)
    logger.info("Attached %s of weights from GMS", format_bytes(weights.shared.nbytes))
    return model
