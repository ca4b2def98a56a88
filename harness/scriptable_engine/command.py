"""The engine's flags, and the plugin that reads them for the supervisor."""

import argparse
import os
from pathlib import Path

from llm_recover.contract.flags import FlagKinds
from llm_recover.contract.hosts import Hosts, Seat
from llm_recover.contract.plugin import Endpoint, Service, Tls

MODULE = "harness.scriptable_engine"
FLAG_KINDS = FlagKinds(
    fixed=["--gpus"], harmless=["--api-key", "--served-model-name"], key_variable="SCRIPTED_KEY"
)


def parse(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--model", help="a folder or a repository, with a template.txt")
    parser.add_argument("--config")
    parser.add_argument("--api-key")
    parser.add_argument("--served-model-name")
    parser.add_argument("--flavour", help="nobody knows what it changes")
    parser.add_argument("--root-path", default="")
    parser.add_argument("--idle-seconds", type=float, default=60)
    parser.add_argument("--uds")
    parser.add_argument("--certfile")
    parser.add_argument("--keyfile")
    parser.add_argument("--key-password")
    parser.add_argument("--renew", action="store_true")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--leader-host")
    parser.add_argument("--leader-port", type=int)
    parser.add_argument("--every-api", action="store_true")
    parser.add_argument("--worker", action="store_true")
    return parser.parse_args(arguments)


def _hosts_of(args):
    if args.nodes == 1:
        return None
    front = "api" if args.every_api or not args.node_rank else "nothing"
    seat = Seat("node", args.node_rank, 1, args.nodes, front)
    return Hosts(seat, args.leader_host, args.leader_port)


class AllButOnce:
    def __contains__(self, route):
        return route != "/once"


class Plugin:
    def recognises(self, command):
        return MODULE in command

    def check_installation(self):
        return os.environ.get("SCRIPTED_VERSION")

    def describe(self, command):
        args = parse(command[command.index(MODULE) + 1 :])
        tls = Tls(
            args.certfile, args.keyfile, key_password=args.key_password, is_renewed=args.renew
        )
        endpoint = Endpoint(args.host, args.port, args.uds, tls if args.certfile else None)
        refused = {"/sleep": "it would lose memory"}
        names = "gpus", "model", "api-key", "served-model-name", "flavour"
        given = {name: getattr(args, name.replace("-", "_")) for name in names}
        shaping = [f"--{name}={value}" for name, value in given.items() if value is not None]
        return Service(
            endpoint,
            {},
            frozenset(["/health"]),
            refused,
            shaping,
            config_file=args.config,
            may_guard_metrics=any(args.script.glob("*.guarded-metrics")),
            root_path=args.root_path,
            idle_seconds=args.idle_seconds,
            repeatable_routes=AllButOnce(),
            steering_routes=["/abort"],
            describing_routes=["/v1/models"],
            queue_gauge="scripted",
            hosts=_hosts_of(args),
            modules_to_import=os.environ.get("SCRIPTED_IMPORTS", "").split(),
            hints_in_paths=(),
            distribution=os.environ.get("SCRIPTED_PACKAGE"),
            flag_kinds=FLAG_KINDS,
        )

    def environment(self, scratch, own_network):
        return {}


PLUGIN = Plugin()
