"""Reads a command with vLLM's own parser, and applies a real start's refusals."""

import argparse
import math

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from llm_recover.contract.inspection import Inspection
from llm_recover.engine import inspection, lmcache
from vllm_recover import flags, hosts, refusals
from vllm_recover.command import SERVE_COMMAND

# vLLM's defaults on a large GPU.
_STEP_TOKENS = 8192
_STEP_REQUESTS = 1024


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = FlexibleArgumentParser()
    flags.add_own_flags(ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser")))
    args: argparse.Namespace = parser.parse_args(["serve", *arguments])
    return args


def inspect(args: argparse.Namespace, found: Inspection) -> None:
    args.model = args.model_tag or args.model
    with inspection.noting_refusals(found):
        refusals.check_arguments(args)
    found.forced = ["--uds", "--middleware (one more)", "--worker-cls"]
    found.forced.append("--enable-extensible-kv-cache")
    if hosts.hosts_of(args):
        found.forced.append("--master-port and --data-parallel-rpc-port, anew for each engine")
        if args.kv_transfer_config or args.kv_offloading_size:
            found.unchecked.append(inspection.never_ran("a KV connector over several hosts"))
    if args.kv_transfer_config:
        found.forced.append("kv_load_failure_policy=recompute, and a suffix of engine_id")
    transfer = args.kv_transfer_config
    if args.kv_offloading_backend == "lmcache" or (
        transfer and transfer.has_connector("LMCacheMPConnector")
    ):
        found.forced.append(lmcache.FORCED)
        found.unchecked += [lmcache.UNCHECKED, inspection.never_ran("vLLM's LMCacheMPConnector")]
    found.processes = _count_processes(args)
    files = args.chat_template, args.tool_parser_plugin, args.reasoning_parser_plugin
    inspection.note_missing_files(found, *files)
    with inspection.reading_model(args.model, found), inspection.noting_refusals(found):
        model = AsyncEngineArgs.from_cli_args(args).create_model_config()
        refusals.check_model(model)
        tokens = args.max_num_batched_tokens or _STEP_TOKENS
        requests = args.max_num_seqs or _STEP_REQUESTS
        ranks = args.tensor_parallel_size
        found.step = inspection.step_shape(model.hf_text_config, tokens, requests, ranks)


def _count_processes(args: argparse.Namespace) -> int:
    servers = flags.count_servers(args)
    workers = args.tensor_parallel_size * args.pipeline_parallel_size
    workers *= args.prefill_context_parallel_size
    per_core = 1 + workers if workers > 1 else 1  # a lone worker runs inside its core
    of_all_ranks = args.data_parallel_size * per_core
    if several := hosts.hosts_of(args):
        of_all_ranks = math.ceil(of_all_ranks * several.seat.count / several.seat.total)
    has_coordinator = args.data_parallel_size > 1 and (several is None or several.seat.leads)
    return int(servers + (servers != 1) + has_coordinator + of_all_ranks)


if __name__ == "__main__":
    inspection.run(SERVE_COMMAND, parse, inspect)
