"""Loads the model through GMS: the first engine publishes it, and the others attach."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from sglang.srt.layers.rotary_embedding.factory import _ROPE_DICT
from sglang.srt.model_loader import loader as stock
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_model, get_spec
from sglang.srt.weight_cache.config import build_load_spec
from torch import nn
from transformers import PreTrainedConfig

from llm_recover.contract.pins import name_in
from llm_recover.engine.rank import context
from llm_recover.engine.rank.models import ModelSource, undone_on_failure
from llm_recover.engine.rank.weights import Checkpoint
from llm_recover.pytorch.graph.reach import ExistingObjects
from llm_recover.pytorch.reader import ModelReader

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_FILE_LOADERS = stock.DefaultModelLoader, stock.ModelOptModelLoader
_DRAFT_FLAGS = (
    "speculative_algorithm",
    "speculative_draft_load_format",
    "speculative_draft_model_quantization",
    "speculative_draft_attention_backend",
    "speculative_draft_kv_cache_dtype",
    "speculative_moe_runner_backend",
    "speculative_dspark_lm_head_dtype",
    "speculative_num_steps",
)

_on_built: list[Callable[[nn.Module], None]] = []


def describe_checkpoint(
    loader: stock.BaseModelLoader, model: ModelConfig, device: torch.device
) -> Checkpoint:
    layout = msgspec.to_builtins(build_load_spec(model, checkpoint_id="-", device=device))
    has_draft = bool(get_spec().speculative_algorithm)
    facts = {
        "engine": f"sglang {metadata.version('sglang')}, torch {torch.__version__}",
        "layout": layout,
        "loader": [str(loader.load_config.load_format), get_model().model_loader_extra_config],
        "kernels": [get_exec().kernel.attention_backend, get_model().kv_cache_dtype],
        "context": context.as_seen_by(model.hf_config, model.context_len, has_draft),
        "generates": model.is_generation,
        "draft": [str(getattr(get_spec(), flag)) for flag in _DRAFT_FLAGS],
        "draft's configuration": _draft_configuration(),
    }
    label = f"sglang {name_in(model.model_path)}"
    return Checkpoint(label, facts, lambda: _find_files(loader, model))


def skip_weight_files(original: object, model: ModelConfig) -> str:
    return ""  # `describe_checkpoint` identifies them, and only in an engine that needs them


def initialize_model(
    original: Callable[..., nn.Module], *args: object, **kwargs: object
) -> nn.Module:
    model = original(*args, **kwargs)
    for listener in _on_built:
        listener(model)
    return model


def _find_files(loader: stock.BaseModelLoader, model: ModelConfig) -> list[str]:
    spec = get_spec()
    if type(loader) not in _FILE_LOADERS or spec.speculative_draft_load_format:
        return []
    files = _weight_files(loader, model.model_path, model.revision)
    if draft := spec.speculative_draft_model_path:
        files += _weight_files(loader, draft, spec.speculative_draft_model_revision)
    return files


def _weight_files(loader: stock.DefaultModelLoader, path: str, revision: str | None) -> list[str]:
    _, files, _ = loader._prepare_weights(
        path, revision, fall_back_to_pt=True, verify_checksum=False
    )
    return list(files)


def _draft_configuration() -> dict[str, Any] | None:
    spec = get_spec()
    if not spec.speculative_draft_model_path:
        return None
    configuration, _ = PreTrainedConfig.get_config_dict(
        spec.speculative_draft_model_path, revision=spec.speculative_draft_model_revision
    )
    return {name: value for name, value in configuration.items() if name != "_commit_hash"}


@dataclass(frozen=True)
class SglangSource(ModelSource):
    loader: stock.BaseModelLoader
    model_config: ModelConfig
    from_disk: Callable[[], nn.Module]

    def load(self, on_built: Callable[[nn.Module], None]) -> nn.Module:
        _on_built.append(on_built)
        try:
            return self.from_disk()
        finally:
            _on_built.clear()

    def metadata(self, model: nn.Module) -> Mapping[str, object]:
        return {}

    def rebuild(self, reader: ModelReader, older: ExistingObjects) -> nn.Module:
        config = self.model_config
        load_config = self.loader.load_config
        quantisation = stock._get_quantization_config(config, load_config)
        with undone_on_failure(_ROPE_DICT):
            with set_default_torch_dtype(config.dtype), torch.device("meta"):
                model: nn.Module = stock._initialize_model(config, load_config, quantisation)
            reader.require_built_alike(model)
            reader.attach(model, older, keep_built=False)
        return model.eval()
