"""What a vLLM command says of the hosts of its replica. It imports no part of vLLM."""

import argparse
from collections.abc import Sequence

from llm_recover.contract.hosts import Front, Hosts, Rendezvous, Seat
from llm_recover.engine.serve_command import peek_all
from llm_recover.errors import UsageError

_DEFAULT_RPC_PORT = 29550

_OF_ITS_PLACE = """
    --node-rank -r --headless --no-headless --master-addr --data-parallel-address -dpa
    --data-parallel-rank -dpn --data-parallel-start-rank -dpr --data-parallel-size-local -dpl
    --data-parallel-hybrid-lb -dph --device-ids --numa-bind-nodes --numa-bind-cpus --download-dir
    --hf-token --kv-events-config --kv-transfer-config
"""
# A headless command usually goes without these.
_OF_ITS_API_SERVERS = """
    --api-server-count -asc --api-key --served-model-name --root-path --middleware --lora-modules
    --chat-template --chat-template-content-format --default-chat-template-kwargs
    --enable-auto-tool-choice --tool-call-parser --tool-parser-plugin --tool-server
    --enable-prompt-tokens-details --enable-force-include-usage --enable-request-id-headers
    --allowed-origins --allowed-methods --allowed-headers --allow-credentials --enable-log-requests
    --enable-log-outputs --max-log-len --uvicorn-log-level --disable-uvicorn-access-log
    --disable-access-log-for-endpoints --disable-fastapi-docs
"""
_OWN_FLAGS = frozenset((_OF_ITS_PLACE + _OF_ITS_API_SERVERS).split())


def read(engine_arguments: Sequence[str]) -> Hosts | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("--api-server-count", "-asc", type=int)
    parser.add_argument("--nnodes", "-n", type=int, default=1)
    parser.add_argument("--node-rank", "-r", type=int, default=0)
    parser.add_argument("--master-addr", default="127.0.0.1")
    parser.add_argument("--master-port", type=int, default=29501)
    parser.add_argument("--data-parallel-size", "-dp", type=int, default=1)
    parser.add_argument("--data-parallel-size-local", "-dpl", type=int)
    parser.add_argument("--data-parallel-rank", "-dpn", type=int)
    parser.add_argument("--data-parallel-start-rank", "-dpr", type=int)
    parser.add_argument("--data-parallel-address", "-dpa")
    parser.add_argument("--data-parallel-rpc-port", "-dpp", type=int)
    return hosts_of(peek_all(parser, engine_arguments))


def hosts_of(args: argparse.Namespace) -> Hosts | None:
    """From vLLM's parsed arguments, or from ours."""
    front: Front = "nothing" if is_headless(args) else "api"
    # Under the external balancer, a node may have a command for each of several ranks.
    shares_a_node = args.data_parallel_rank is not None and args.data_parallel_size > args.nnodes
    if args.nnodes > 1 and not shares_a_node:
        seat = Seat("node", args.node_rank, 1, args.nnodes, front)
        if seat.first == 0 and not seat.leads:
            raise UsageError("node 0 leads the replica, and so cannot be --headless")
    else:
        seat = _data_parallel_seat(args, front)
        if seat.leads and seat.count >= seat.total:
            return None
    if args.nnodes > 1:
        return Hosts(seat, args.master_addr, args.master_port, _OWN_FLAGS)
    port = args.data_parallel_rpc_port or _DEFAULT_RPC_PORT
    return Hosts(seat, args.data_parallel_address or args.master_addr, port, _OWN_FLAGS)


def is_headless(args: argparse.Namespace) -> bool:
    return bool(args.headless or args.api_server_count == 0)


def meet_at(rendezvous: Rendezvous, args: argparse.Namespace) -> None:
    """vLLM finds all its other ports itself."""
    args.master_port = rendezvous.first_port
    args.data_parallel_rpc_port = rendezvous.first_port + 1


def _data_parallel_seat(args: argparse.Namespace, front: Front) -> Seat:
    total = args.data_parallel_size
    if args.data_parallel_rank is not None:
        return Seat("DP rank", args.data_parallel_rank, 1, total, front)
    count = total if args.data_parallel_size_local is None else args.data_parallel_size_local
    return Seat("DP rank", args.data_parallel_start_rank or 0, count, total, front)
