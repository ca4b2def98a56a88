"""Reads a command with SGLang's own parser, and applies a real start's refusals."""

import argparse

from sglang.cli.serve import _extract_model_type_override, _normalize_positional_model_path
from sglang.srt.hf_transformers.common import get_hf_text_config
from sglang.srt.hf_transformers.config import get_config
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from llm_recover.contract.inspection import Inspection
from llm_recover.engine import inspection, lmcache
from sglang_recover import flags, refusals
from sglang_recover.command import SERVE_COMMAND

# About what SGLang chooses on a large GPU.
_STEP_TOKENS = 8192
_STEP_REQUESTS = 256


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags.add_own_flags(parser)
    _, arguments = _extract_model_type_override(arguments)
    arguments, _ = _normalize_positional_model_path(arguments)
    if "--config" in arguments:
        arguments = ConfigArgumentMerger(parser).merge_config_with_args(arguments)
    return parser.parse_args(arguments)


def inspect(args: argparse.Namespace, found: Inspection) -> None:
    with inspection.noting_refusals(found):
        refusals.check_arguments(args)
    found.forced = ["a Unix socket for --host and --port", "--nccl-port", "--dist-init-addr"]
    if args.disaggregation_mode == "decode":
        found.forced.append("--disaggregation-decode-retraction-backup cpu_tensor")
    if args.enable_lmcache:
        found.forced.append(lmcache.FORCED)
        found.unchecked.append(lmcache.UNCHECKED)
    if args.attn_cp_size > 1 or args.dcp_size > 1:
        found.unchecked.append(inspection.never_ran("context parallelism"))
    shares_cache = args.enable_lmcache or args.enable_hierarchical_cache
    if args.nnodes > 1 and (shares_cache or args.disaggregation_mode != "null"):
        found.unchecked.append(inspection.never_ran("a KV connector over several hosts"))
    found.processes = _count_processes(args)
    inspection.note_missing_files(found, args.chat_template, args.completion_template)
    with inspection.reading_model(args.model_path, found):
        config = get_config(args.model_path, args.trust_remote_code, args.revision)
        chunk = args.chunked_prefill_size or 0
        tokens = chunk if chunk > 0 else _STEP_TOKENS
        requests = args.max_running_requests or _STEP_REQUESTS
        text = get_hf_text_config(config)
        found.step = inspection.step_shape(text, tokens, requests, args.tp_size)


def _count_processes(args: argparse.Namespace) -> int:
    schedulers = args.dp_size * args.pp_size * args.tp_size // max(args.nnodes, 1)
    has_controller = args.dp_size * args.attn_dp_size > 1
    if args.node_rank:
        return int(1 + has_controller + schedulers)
    servers = args.tokenizer_worker_num
    return int(servers + (servers > 1) + 1 + has_controller + schedulers)  # with the detokenizer


if __name__ == "__main__":
    inspection.run(SERVE_COMMAND, parse, inspect)
