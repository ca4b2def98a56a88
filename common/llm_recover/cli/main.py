"""The subcommands. Each imports late, so that the long-lived supervisor loads only what it uses."""

import argparse
import json
import math
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from llm_recover import options
from llm_recover.cli import engine_command
from llm_recover.errors import UsageError
from llm_recover.system.console import exit_on_error

app = typer.Typer(
    help="Sub-second failover for LLM serving engines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

snapshot = typer.Typer(help="Manage snapshots.", no_args_is_help=True)
app.add_typer(snapshot, name="snapshot")

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Typer passes all words of such a subcommand on to `engine_command`, which says why.
_TAKES_A_COMMAND: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}
_Directory = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        "--recover-dir",
        envvar="LLM_RECOVER_DIR",
        help="The replica's directory. Not needed while only one replica runs.",
    ),
]
_SnapshotDir = Annotated[
    Path,
    typer.Option("--snapshot-dir", "--recover-snapshot-dir", envvar="LLM_RECOVER_SNAPSHOT_DIR"),
]
_Name = Annotated[str, typer.Argument(help="A snapshot's name, or its first characters.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"llm-recover {metadata.version('llm-recover')}")
        raise typer.Exit


@app.callback()
def _before_any_subcommand(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command(**_TAKES_A_COMMAND)
def serve(context: typer.Context) -> None:
    """Run an engine's serve command with recovery."""
    # For the time until the supervisor sets its own handler. In a container this may be PID 1,
    # which never gets a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    from llm_recover.supervisor.main import supervise
    from llm_recover.system.outlet import log_without_blocking

    parser = engine_command.parser_for("serve", serve.__doc__)
    parser.add_argument("--unreachable", action="store_true", help=argparse.SUPPRESS)
    parsed = engine_command.parse(parser, context.args)
    with exit_on_error("llm-recover"):
        if options.is_switched_off(os.environ):
            engine_command.run_as_stock(parsed.command)
    with exit_on_error("llm-recover"), log_without_blocking("recover"):
        flags = options.given_flags(parsed)
        raise SystemExit(supervise(parsed.command, flags, listen=not parsed.unreachable))


@app.command(**_TAKES_A_COMMAND)
def check(context: typer.Context) -> None:
    """Say whether a command can be protected. It needs no GPU and no weights."""
    import msgspec

    from llm_recover.cli import check as command

    parser = engine_command.parser_for("check", check.__doc__)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parsed = engine_command.parse(parser, context.args)
    with exit_on_error("llm-recover"):
        verdict = command.check(parsed.command, options.given_flags(parsed))
    if parsed.json:
        print(msgspec.json.encode(verdict).decode())
    else:
        command.print_verdict(verdict)
    raise SystemExit(0 if verdict.can_be_protected else 2)


@app.command(**_TAKES_A_COMMAND)
def drill(context: typer.Context) -> None:
    """Run a command stock and protected, kill it under load, and compare the answers."""
    from llm_recover.cli import drill as command

    with exit_on_error("llm-recover"):
        passed = command.drill(context.args, drill.__doc__)
    raise SystemExit(0 if passed else 1)


@app.command()
def status(
    directory: _Directory = None,
    as_json: _Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Print again at each change.")] = False,
) -> None:
    """Show a replica's engines and recoveries."""
    from llm_recover.cli.status import print_changes, print_status
    from llm_recover.supervisor.client import NotRunningError, get_status

    with exit_on_error("llm-recover"):
        try:
            directory = _replica_directory(directory)
            if watch:
                print_changes(directory, as_json)
            else:
                print_status(get_status(directory), as_json)
        except NotRunningError:
            if not options.is_switched_off(os.environ):
                raise
            # It succeeds, since it may be a container's probe.
            print('{"state":"off"}' if as_json else "Recovery is off, by LLM_RECOVER=0.")


@app.command()
def doctor(
    criu: Annotated[
        Path | None,
        typer.Option("--criu", "--recover-criu", envvar="LLM_RECOVER_CRIU", help="The program."),
    ] = None,
    peer_certificate: Annotated[
        Path | None,
        typer.Option(
            "--peer-certificate",
            "--recover-peer-certificate",
            envvar="LLM_RECOVER_PEER_CERTIFICATE",
            help="Also check what a replica over several hosts needs.",
        ),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Check this machine, and say which rungs of recovery it offers."""
    import asyncio

    import msgspec

    from llm_recover.doctor.report import examine, print_report

    with exit_on_error("llm-recover"):
        program = _as_option("criu", criu).criu
        certificate = _as_option("peer_certificate", peer_certificate).peer_certificate
    report = asyncio.run(examine(program, certificate))
    if as_json:
        print(msgspec.json.encode(report).decode())
    else:
        print_report(report)
    raise SystemExit(0 if report.rungs["shadow"] else 1)


@app.command()
def failover(
    directory: _Directory = None,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for streams that cannot be resumed.")
    ] = 60,
) -> None:
    """Replace a healthy primary, with no failed request."""
    from llm_recover.cli.status import print_tables
    from llm_recover.supervisor.client import fail_over

    with exit_on_error("llm-recover"):
        print_tables(fail_over(_replica_directory(directory), timeout))


@app.command()
def reload(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- NEW ENGINE COMMAND]",
            help="By default the same, with its files read again.",
        ),
    ] = None,
    directory: _Directory = None,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for requests that need the old engine.")
    ] = 60,
    variables: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="NAME[=VALUE]", help="A variable to change. Repeat it."),
    ] = None,
) -> None:
    """Change a replica's flags, files, engine or checkpoint, with no failed request."""
    from llm_recover.cli.reload import request_for
    from llm_recover.cli.status import print_tables
    from llm_recover.supervisor import client
    from llm_recover.system.console import printable

    def show(progress: str) -> None:
        print(f"Reloading: {printable(progress)}", file=sys.stderr)

    with exit_on_error("llm-recover"):
        request = request_for(command or [], variables or [], timeout)
        print_tables(client.reload(_replica_directory(directory), request, show))


@app.command()
def failures(
    directory: _Directory = None,
    as_json: _Json = False,
    as_trace: Annotated[bool, typer.Option("--csv", help="Print a trace for `savings`.")] = False,
) -> None:
    """Say why engines have failed, also after their replica has ended."""
    import msgspec

    from llm_recover.cli import failures as command

    with exit_on_error("llm-recover"):
        if as_json and as_trace:
            raise UsageError("choose --json or --csv")
        records = command.find(_as_option("dir", directory).dir)
    if as_json:
        print(msgspec.json.encode(records).decode())
    elif as_trace:
        command.print_trace(records)
    else:
        command.print_failures(records)


@app.command()
def savings(
    trace: Annotated[Path, typer.Argument(help="A CSV file with gpus and recovery_seconds.")],
    pause: Annotated[float, typer.Option(min=0, help="Seconds that a failover takes.")] = 7,
    shadow_seconds: Annotated[
        float | None,
        typer.Option(min=0, help="Until the next shadow is ready. By default a full recovery."),
    ] = None,
    kv_percent: Annotated[
        float, typer.Option(min=0, max=100, help="Of the KV cache, given up for shadows.")
    ] = 9,
    fleet_gpus: Annotated[
        float | None, typer.Option(min=0, help="All GPUs that would have shadows.")
    ] = None,
    days: Annotated[
        float | None, typer.Option(min=0, help="That the trace covers. By default by its times.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it, to a PNG, SVG or PDF file.")] = None,
    as_json: _Json = False,
) -> None:
    """Replay a fleet's failures, and say what shadows would have saved and cost."""
    import msgspec

    from llm_recover.cli.savings import print_savings
    from llm_recover.savings import plot as plotting
    from llm_recover.savings import replay
    from llm_recover.savings.trace import read

    with exit_on_error("llm-recover"):
        numbers = pause, shadow_seconds, kv_percent, fleet_gpus, days
        if not all(math.isfinite(number or 0) for number in numbers):
            raise UsageError("each number must be finite")
        rows = read(trace.expanduser())
        assumed = replay.Assumptions(pause, shadow_seconds, kv_percent / 100, fleet_gpus, days)
        found = replay.replay(rows, assumed)
        if plot:
            plotting.draw(rows, pause, plot.expanduser())
    if as_json:
        print(json.dumps(msgspec.to_builtins(found)))
    else:
        print_savings(found)


@app.command("peer-certificate")
def create_peer_certificate(path: Annotated[Path, typer.Argument(help="A new file.")]) -> None:
    """Make the file by which the hosts of one replica know each other. Copy it to each."""
    from llm_recover.supervisor.hosts import trust

    with exit_on_error("llm-recover"):
        trust.create(path.expanduser())


@snapshot.command(**_TAKES_A_COMMAND)
def create(context: typer.Context) -> None:
    """Start an engine on no public port, take its snapshot unless there is one, and stop."""
    from llm_recover.cli.snapshot_create import create_snapshot

    parser = engine_command.parser_for("snapshot create", create.__doc__)
    parsed = engine_command.parse(parser, context.args)
    with exit_on_error("llm-recover"):
        create_snapshot(parsed.command, options.given_flags(parsed))


@snapshot.command("list")
def list_snapshots(directory: _SnapshotDir, as_json: _Json = False) -> None:
    """List the snapshots, and say which are stale."""
    from llm_recover.cli import snapshots

    with exit_on_error("llm-recover"):
        snapshots.print_list(_store(directory), as_json)


@snapshot.command()
def inspect(directory: _SnapshotDir, name: _Name = "", as_json: _Json = False) -> None:
    """Show what a snapshot holds and depends on."""
    from llm_recover.cli import snapshots

    with exit_on_error("llm-recover"):
        snapshots.inspect(_store(directory), name, as_json)


@snapshot.command()
def verify(directory: _SnapshotDir, name: _Name = "") -> None:
    """Read every byte of a snapshot, or of all, and check it."""
    from llm_recover.cli import snapshots

    with exit_on_error("llm-recover"):
        snapshots.verify(_store(directory), name)


@snapshot.command()
def prune(
    directory: _SnapshotDir,
    name: _Name = "",
    everything: Annotated[bool, typer.Option("--all", help="Remove every snapshot.")] = False,
) -> None:
    """Remove the named snapshot, or else the stale, damaged and unfinished. None in use is."""
    from llm_recover.cli import snapshots

    with exit_on_error("llm-recover"):
        snapshots.prune(_store(directory), name, everything)


@app.command()
def demo(
    engine: Annotated[str, typer.Option(help="The engine to run.")] = "vllm",
    model: Annotated[str, typer.Option(help="A small chat model.")] = DEMO_MODEL,
) -> None:
    """Start a model, and kill its engine in the middle of an answer."""
    from llm_recover.cli.demo import run_demo

    with exit_on_error("llm-recover"):
        run_demo(engine, model)


def _replica_directory(chosen: Path | None) -> Path:
    from llm_recover.supervisor.client import only_replica

    return _as_option("dir", chosen).dir or only_replica()


def _store(chosen: Path) -> Path:
    directory = _as_option("snapshot_dir", chosen).snapshot_dir
    if directory is None:
        raise UsageError(f"--snapshot-dir is {str(chosen)!r}, which turns snapshots off")
    return directory


def _as_option(name: str, typed: Path | None) -> options.Options:
    """So that a word such as `off` means what it does to a replica."""
    return options.resolve({name: str(typed or "")}, {})
