"""Which of vLLM's arguments name inputs, and their pinned copies in their place."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.transformers_utils.utils import maybe_model_redirect

from llm_recover.contract.pins import Hub, name_in
from llm_recover.engine.server.inputs import pin

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_FILES = ("chat_template", "tool_parser_plugin", "reasoning_parser_plugin")
_BUILT_IN_GENERATION_CONFIGS = ("auto", "vllm")


def on_hub(revision: str | None = None, download_dir: str | None = None) -> Hub | None:
    return None if envs.VLLM_USE_MODELSCOPE else Hub(revision, download_dir)


def use_pinned(args: argparse.Namespace) -> None:
    typed_model = vars(args).get("model_tag") or args.model
    args.served_model_name = args.served_model_name or [typed_model]
    _pin_small_files(args, typed_model)  # first: it needs the revision as typed
    model = _pin_model(typed_model, args.revision, args.code_revision, args.download_dir)
    args.model = model["model"]
    args.model_tag = model["model"]
    args.revision = model["revision"]
    args.code_revision = model.get("code_revision", args.code_revision)
    _pin_draft(args, typed_model, model)
    for module in args.lora_modules or []:
        module.path = pin(module.path, "adapter", on_hub()).path
    for modality, path in (args.default_mm_loras or {}).items():
        args.default_mm_loras[modality] = pin(path, "adapter", on_hub()).path


def compile_factors(
    original: Callable[[ModelConfig], dict[str, object]], config: ModelConfig
) -> dict[str, object]:
    """Key compiled code by the model's name: its pinned path is new with every replica."""
    return original(config) | {"model": name_in(config.model)}


def _pin_small_files(args: argparse.Namespace, typed_model: str) -> None:
    if args.tokenizer == typed_model and not args.tokenizer_revision:
        args.tokenizer = None
    if args.tokenizer or args.tokenizer_revision:
        name = maybe_model_redirect(args.tokenizer or typed_model)
        args.tokenizer = pin(name, "files", on_hub(args.tokenizer_revision or args.revision)).path
    if args.hf_config_path:
        name = maybe_model_redirect(args.hf_config_path)
        args.hf_config_path = pin(name, "files", on_hub(args.revision)).path
    if args.generation_config not in _BUILT_IN_GENERATION_CONFIGS:
        args.generation_config = pin(args.generation_config, "files", on_hub()).path
    for flag in _FILES:
        if value := getattr(args, flag):
            setattr(args, flag, pin(value, "files").path)


def _pin_draft(args: argparse.Namespace, typed_model: str, target: dict[str, str | None]) -> None:
    draft = args.speculative_config or {}
    if args.spec_model and "model" not in draft:  # vLLM refuses a command that has both
        draft["model"] = args.spec_model
        args.speculative_config = draft
        args.spec_model = None
    if draft.get("model") == typed_model and not draft.get("revision"):
        draft |= target
    elif _names_a_model(draft):
        draft |= _pin_model(
            draft["model"], draft.get("revision"), draft.get("code_revision"), args.download_dir
        )


def _pin_model(
    name: str, revision: str | None, code_revision: str | None, download_dir: str | None
) -> dict[str, str | None]:
    name = maybe_model_redirect(name)
    model = pin(name, "model", on_hub(revision, download_dir))
    pinned = {"model": model.path, "revision": model.revision or revision}
    if code_revision is None or Path(name).exists():
        return pinned
    code = pin(name, "files", on_hub(code_revision))
    if code.revision != model.revision:
        pinned["model"] = name  # one folder cannot hold two commits, but the hub's cache can
    return pinned | {"code_revision": code.revision or code_revision}


def _names_a_model(draft: dict[str, Any]) -> bool:
    """For some methods the model is the method's name, or a class of the user's."""
    name = draft.get("model") or ""
    return bool(name) and ("/" in name or Path(name).exists())
