"""What an SGLang command says of the hosts of its replica. It imports no part of SGLang."""

import argparse
from collections.abc import Sequence

from llm_recover.contract.hosts import Hosts, Seat
from llm_recover.engine.serve_command import peek_all
from llm_recover.errors import UsageError

_OF_ITS_PLACE = """
    --node-rank --dist-init-addr --nccl-init-addr --nccl-port --base-gpu-id --gpu-id-step
    --numa-node --download-dir --disaggregation-ib-device --kv-events-config
"""
# Only node 0 has one.
_OF_ITS_API_SERVER = """
    --api-key --admin-api-key --served-model-name --chat-template --completion-template
    --tool-call-parser --tool-server --enable-cache-report --log-level --log-level-http
    --log-requests --log-requests-level
"""
_OWN_FLAGS = frozenset((_OF_ITS_PLACE + _OF_ITS_API_SERVER).split())


def read(engine_arguments: Sequence[str]) -> Hosts | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--dist-init-addr", "--nccl-init-addr")
    return hosts_of(peek_all(parser, engine_arguments))


def hosts_of(args: argparse.Namespace) -> Hosts | None:
    """From SGLang's parsed arguments, or from ours."""
    if args.nnodes <= 1:
        return None
    host, _, port = (args.dist_init_addr or "").rpartition(":")
    if not (host and port.isdecimal()):
        raise UsageError("--nnodes needs --dist-init-addr HOST:PORT, with the address of node 0")
    seat = Seat("node", args.node_rank, 1, args.nnodes, "health" if args.node_rank else "api")
    return Hosts(seat, host.strip("[]"), int(port), _OWN_FLAGS)
