"""The `gms-server` command."""

import asyncio
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gms_server.server import serve
from llm_recover.errors import UsageError
from llm_recover.gms import client
from llm_recover.gms.protocol import SetInfo
from llm_recover.system.console import exit_on_error, print_table
from llm_recover.system.outlet import log_without_blocking
from llm_recover.system.units import format_bytes

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_SOCKET = typer.Option("--socket", metavar="PATH", help="The server's Unix socket.")


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context,
    socket: Annotated[Path | None, _SOCKET] = None,
    device: Annotated[
        str | None, typer.Option(metavar="UUID", help="Serve only this GPU, or `host`.")
    ] = None,
    supervised: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Keep model weights in memory for engines that come and go."""
    if context.invoked_subcommand:
        return
    with exit_on_error("gms-server"), log_without_blocking("gms"):
        if socket is None:
            raise UsageError("--socket PATH is required")
        asyncio.run(serve(socket.expanduser(), device, supervised))


@app.command("list")
def list_sets(
    socket: Annotated[Path, _SOCKET],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    with_unlisted: Annotated[
        bool, typer.Option("--all", help="The replicas' KV pools too.")
    ] = False,
) -> None:
    """List a running server's sets."""
    with exit_on_error("gms-server"):
        sets = client.list_sets(socket.expanduser(), with_unlisted)
    if as_json:
        print(msgspec.json.encode(sets).decode())
    else:
        _print_sets(sets)


@app.command()
def evict(
    socket: Annotated[Path, _SOCKET],
    fingerprint: Annotated[str, typer.Argument(help="Its first characters. Default: all.")] = "",
) -> None:
    """Free the sets that nobody leases."""
    with exit_on_error("gms-server"):
        evicted = client.evict(socket.expanduser(), fingerprint)
        if fingerprint and not evicted:
            raise UsageError(f"no set starts with {fingerprint!r}, or it is still leased")
    _print_sets(evicted)


def _print_sets(sets: list[SetInfo]) -> None:
    rows = [
        [
            info.key.fingerprint[:12],
            info.key.device,
            info.state,
            format_bytes(info.size),
            info.readers,
            info.label,
        ]
        for info in sets
    ]
    print_table(["fingerprint", "device", "state", "size", "readers", "model"], rows)
