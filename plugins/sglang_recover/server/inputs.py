"""Which of SGLang's arguments name inputs, and their pinned copies in their place."""

import argparse
from typing import Any

from sglang.srt.environ import envs

from llm_recover.contract.pins import Hub
from llm_recover.engine.server.inputs import pin

_FILES = (
    "chat_template",
    "completion_template",
    "quantization_param_path",
    "decrypted_config_file",
    "decrypted_draft_config_file",
    "init_expert_location",
    "speculative_token_map",
    "speculative_ngram_external_corpus_path",
    "speculative_dspark_sps_table_path",
    "speculative_dspark_confidence_sts_path",
)


def on_hub(revision: str | None = None, download_dir: str | None = None) -> Hub | None:
    return None if envs.SGLANG_USE_MODELSCOPE.get() else Hub(revision, download_dir)


def use_pinned(args: argparse.Namespace) -> None:
    typed_model = args.model_path
    typed_revision = args.revision
    args.served_model_name = args.served_model_name or typed_model
    model = pin(typed_model, "model", on_hub(typed_revision, args.download_dir))
    args.model_path = model.path
    args.revision = model.revision or typed_revision
    if args.tokenizer_path == typed_model:
        args.tokenizer_path = model.path
    elif args.tokenizer_path:
        args.tokenizer_path = pin(args.tokenizer_path, "files", on_hub(typed_revision)).path
    if draft_name := args.speculative_draft_model_path:
        revision = args.speculative_draft_model_revision
        draft = pin(draft_name, "model", on_hub(revision, args.download_dir))
        args.speculative_draft_model_path = draft.path
        args.speculative_draft_model_revision = draft.revision or revision
    if args.lora_paths:
        args.lora_paths = [_pin_adapter(named) for named in args.lora_paths]
    for flag in _FILES:
        if value := getattr(args, flag):
            setattr(args, flag, pin(value, "files").path)


def _pin_adapter(named: str | dict[str, Any]) -> dict[str, Any]:
    """It is given as PATH, as NAME=PATH or as a mapping."""
    if isinstance(named, str):
        name, equals, path = named.partition("=")
        named = {"lora_name": name, "lora_path": path if equals else name}
    return named | {"lora_path": pin(named["lora_path"], "adapter", on_hub()).path}
