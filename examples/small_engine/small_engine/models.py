"""Where a model comes from: a transformers checkpoint, or a seed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from small_engine import seeded
from small_engine.attention import IMPLEMENTATION
from small_engine.settings import Settings, SettingsError, parse_size

SEEDED = "seeded:"
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# These choose their frequencies on the CPU in each step, which a CUDA graph would not repeat.
_CHANGING_ROPES = ("dynamic", "longrope")


class Tokenizer(Protocol):
    def encode(self, text: str, /) -> list[int]: ...

    def decode(self, tokens: Sequence[int], /) -> str: ...


class Recipe(ABC):
    """All that is known of a model before it has weights."""

    config: Any
    tokenizer: Tokenizer

    def __init__(self, settings: Settings) -> None:
        self.name = settings.model
        self.context = settings.max_model_len
        self.device = _choose_device(settings.device)
        self.dtype_name = settings.dtype or ("float32" if self.device.type == "cpu" else "bfloat16")
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)

    @property
    def end_tokens(self) -> frozenset[int]:
        named = self.config.eos_token_id
        if isinstance(named, int):
            return frozenset([named])
        return frozenset(named or [])

    def build_empty(self) -> nn.Module:
        with torch.device("meta"):
            config = copy.deepcopy(self.config)  # transformers writes the dtype into it
            model: nn.Module = AutoModelForCausalLM.from_config(
                config, dtype=self.dtype, attn_implementation=IMPLEMENTATION
            )
        return model.eval()

    @abstractmethod
    def load(self) -> nn.Module:
        """The model with its weights, on the device."""

    @abstractmethod
    def weight_files(self) -> list[str]: ...


class Seeded(Recipe):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        size = parse_size(settings.model.removeprefix(SEEDED))
        self.config = seeded.config_of_size(size, self.dtype, self.context)
        self.tokenizer = seeded.Characters()
        self._seed = settings.seed

    def load(self) -> nn.Module:
        model = self.build_empty().to_empty(device=self.device)
        seeded.fill(model, self.config.hidden_size, self._seed)
        # The rotary embedding computes its frequencies in its constructor, and on the meta device
        # they got no values. So it is built again.
        rotary_class = type(model.get_submodule("model.rotary_emb"))
        rotary = rotary_class(self.config)
        model.set_submodule("model.rotary_emb", rotary.to(self.device))
        return model

    def weight_files(self) -> list[str]:
        return []


class Pretrained(Recipe):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        try:
            self._directory = _local_copy(settings.model, settings.revision)
            self.config = AutoConfig.from_pretrained(self._directory)
            self._require_supported()
            tokenizer: Any = AutoTokenizer.from_pretrained(self._directory)
        except (OSError, ValueError) as error:
            raise SettingsError(f"cannot open the model {settings.model}: {error}") from error
        self.tokenizer = tokenizer

    def load(self) -> nn.Module:
        model: nn.Module = AutoModelForCausalLM.from_pretrained(
            self._directory, dtype=self.dtype, attn_implementation=IMPLEMENTATION
        )
        return model.to(self.device)

    def weight_files(self) -> list[str]:
        return sorted(map(str, self._directory.glob("*.safetensors")))

    def _require_supported(self) -> None:
        config = self.config.to_dict()
        if config["model_type"] not in _ARCHITECTURES:
            raise ValueError(f"it is a {config['model_type']}, not {' or '.join(_ARCHITECTURES)}")
        if config.get("use_sliding_window") or config.get("quantization_config"):
            raise ValueError("sliding windows and quantisation are not supported")
        rope = config["rope_parameters"]["rope_type"]
        if rope in _CHANGING_ROPES:
            raise ValueError(f"{rope} rotary embeddings are not supported")
        limit = config["max_position_embeddings"]
        if self.context > limit:
            raise ValueError(f"--max-model-len is above its {limit} positions")


def recipe_for(settings: Settings) -> Recipe:
    return Seeded(settings) if settings.model.startswith(SEEDED) else Pretrained(settings)


def _local_copy(model: str, revision: str | None) -> Path:
    if Path(model).is_dir():
        return Path(model)
    patterns = ["*.json", "*.safetensors", "merges.txt"]
    return Path(
        snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    )


def _choose_device(kind: str | None) -> torch.device:
    if kind != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", 0)
    if kind == "cuda":
        raise SettingsError("--device cuda was given, but torch finds no GPU")
    return torch.device("cpu")
