"""Loads the model through GMS: the first engine publishes it, and the others attach."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import torch
import vllm
from torch import nn
from typing_extensions import override
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config.utils import normalize_value
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import get_model_loader, register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_draft_load_config, initialize_model
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from llm_recover.contract.pins import name_in
from llm_recover.engine.rank import context
from llm_recover.engine.rank.models import Models, ModelSource, undone_on_failure
from llm_recover.engine.rank.weights import Checkpoint
from llm_recover.errors import UsageError
from llm_recover.pytorch.graph.reach import ExistingObjects
from llm_recover.pytorch.reader import ModelReader
from vllm_recover import compat
from vllm_recover.patching import wrap

logger = init_logger("vllm.recover")

_PREFIX = "recover-"  # before the user's load format


def describe_checkpoint(config: VllmConfig) -> Checkpoint:
    model: ModelConfig = config.model_config
    parallel = config.parallel_config
    load = config.load_config
    # vLLM's key would read the checkpoint's headers, which every fine-tune shares, and which a
    # shadow must not depend on.
    nameless = copy.copy(model)
    nameless.model = ""
    nameless.revision = None
    key = compat.WeightCacheKey.from_model_config(
        nameless,
        parallel.tensor_parallel_size,
        get_tensor_model_parallel_rank(),
        cache_config=config.cache_config,
        enable_expert_parallel=parallel.enable_expert_parallel,
        expert_placement_strategy=parallel.expert_placement_strategy,
        kernel_config=config.kernel_config,
    )
    has_draft = config.speculative_config is not None
    facts: dict[str, object] = {
        "engine": f"vllm {vllm.__version__}, torch {torch.__version__}",
        "layout": dataclasses.asdict(key),
        "division": [
            parallel.data_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
            parallel.all2all_backend,
        ],
        "architecture": model.hf_config.to_json_string(),
        "implementation": [model.model_impl, model.convert_type],
        "context": context.as_seen_by(model.hf_config, model.max_model_len, has_draft),
        "loader": [load.load_format, normalize_value(load.model_loader_extra_config)],
        "kernels": [normalize_value(config.attention_config), envs.compile_factors()],
        "lora": config.lora_config is not None,
    }
    loads = [(model, load)]
    if (speculation := config.speculative_config) and speculation.draft_model_config:
        draft = speculation.draft_model_config
        loads.append((draft, get_draft_load_config(config)))
        facts["draft"] = {
            "method": [speculation.method, speculation.num_speculative_tokens],
            "architecture": draft.hf_config.to_json_string(),
            "layout": [
                str(draft.dtype),
                draft.quantization,
                speculation.draft_tensor_parallel_size,
            ],
            "kernels": normalize_value([speculation.moe_backend, speculation.attention_backend]),
        }
    return Checkpoint(f"vllm {name_in(model.model)}", facts, lambda: _find_files(loads))


def _find_files(loads: list[tuple[ModelConfig, LoadConfig]]) -> list[str]:
    files: list[str] = []
    for model, load_config in loads:
        loader = get_model_loader(load_config)
        if not isinstance(loader, DefaultModelLoader):
            return []
        files += _weight_files(loader, model)
    return files


def _weight_files(loader: DefaultModelLoader, model: ModelConfig) -> list[str]:
    _, files, *_ = loader._prepare_weights(model.model, None, model.revision, True, None)
    return list(files)


@contextmanager
def loading_through(models: Models, config: VllmConfig) -> Iterator[None]:
    """Route every load through GMS: the main model's, and then a draft model's."""
    # Shared weights are never reloaded. vLLM's other mode keeps records that a shadow cannot take.
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    load_configs = [config.load_config]
    if config.speculative_config and config.speculative_config.draft_load_config:
        load_configs.append(config.speculative_config.draft_load_config)
    users_formats = [load_config.load_format for load_config in load_configs]

    def prefix_formats(prefix: str) -> None:
        for load_config, users_format in zip(load_configs, users_formats, strict=True):
            load_config.load_format = prefix + users_format

    class GmsLoader(BaseModelLoader):
        @override
        def load_model(
            self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
        ) -> nn.Module:
            prefix_formats("")
            users_format = self.load_config.load_format.removeprefix(_PREFIX)
            stock = get_model_loader(
                dataclasses.replace(self.load_config, load_format=users_format)
            )
            model = models.next(_Source(stock, vllm_config, model_config, prefix))
            prefix_formats(_PREFIX)
            return model

        @override
        def download_model(self, model_config: ModelConfig) -> None:
            """The user's own loader does, if the weights are needed."""

        @override
        def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
            raise UsageError("weights that are shared through GMS cannot be loaded again")

    for users_format in set(users_formats):
        register_model_loader(_PREFIX + users_format)(GmsLoader)
    prefix_formats(_PREFIX)
    yield
    prefix_formats("")
    models.finish()


@dataclasses.dataclass(frozen=True)
class _Source(ModelSource):
    stock: BaseModelLoader
    config: VllmConfig
    model_config: ModelConfig
    prefix: str

    def load(self, on_built: Callable[[nn.Module], None]) -> nn.Module:
        def create_model(
            original: Callable[..., nn.Module], *args: object, **kwargs: object
        ) -> nn.Module:
            model = original(*args, **kwargs)
            on_built(model)
            return model

        wrap(self.stock, "create_model", create_model)
        try:
            loaded: nn.Module = self.stock.load_model(self.config, self.model_config, self.prefix)
        finally:
            del self.stock.create_model
        return loaded

    def metadata(self, model: nn.Module) -> Mapping[str, object]:
        return dict(compat.export_model_attrs(model))

    def rebuild(self, reader: ModelReader, older: ExistingObjects) -> nn.Module:
        """vLLM's `build_model_from_processed_weights` would make up a missing tensor instead."""
        compilation = self.config.compilation_config
        layers = (compilation.static_forward_context, compilation.static_all_moe_layers)
        with (
            undone_on_failure(*layers, _ROPE_DICT),
            set_default_torch_dtype(cast(torch.dtype, self.model_config.dtype)),
        ):
            with torch.device("meta"):
                model: nn.Module = initialize_model(
                    self.config, model_config=self.model_config, prefix=self.prefix
                )
            reader.require_built_alike(model)
            with reader.processing_again(model, older):
                # Loading sets these attributes on the model, and processing reads them.
                for name, flag in reader.metadata["engine"].items():
                    if getattr(model, name, None) != flag:
                        setattr(model, name, flag)
                _process_again(model, reader.device)
            reader.attach(model, older, keep_built=True)
            reader.take_published_contents(model)
        return model.eval()


def _process_again(model: nn.Module, device: torch.device) -> None:
    """Let vLLM set up what it can for processed weights, as that may reach beyond the model.

    What it cannot set up comes from the first engine, when the model is attached.
    """
    with weights_already_processed():
        left = [name for name, layer in model.named_modules() if not _process_layer(layer)]
        if left:  # the model's own steps may launch those layers' kernels
            logger.info("Taking the first engine's state for %d layer(s)", len(left))
        else:
            finalize_model_weights(model, device)


def _process_layer(layer: nn.Module) -> bool:
    """Whether nothing is left to do for it."""
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, QuantizeMethodBase):
        return True
    if not method.supports_pre_processed_weights:
        return False
    try:
        method.process_weights_after_loading(layer)
    except RuntimeError:  # how it refuses for some of its kernels
        logger.debug("vLLM refuses processed weights", exc_info=True)
        return False
    return True
