"""The subcommands. Each imports its own work, so that the supervisor carries only its own."""

import argparse
from pathlib import Path
from typing import Annotated

import typer

from llm_recover import options
from llm_recover.console import exit_on_error, log_to_stderr

app = typer.Typer(
    help="Sub-second failover for LLM serving engines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def serve(context: typer.Context) -> None:
    """Run an engine's serve command with recovery."""
    from llm_recover.supervisor.main import supervise

    # argparse, because the engines' own parsers share these flags.
    parser = argparse.ArgumentParser(
        prog="llm-recover serve",
        usage="%(prog)s [OPTIONS] -- ENGINE COMMAND",
        description=serve.__doc__,
        epilog="Each option is also a variable: --shadows is LLM_RECOVER_SHADOWS.",
        allow_abbrev=False,
    )
    options.add_flags(parser, short=True)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: vllm serve MODEL")
    parsed = parser.parse_args(context.args)
    if not parsed.command:
        parser.error("an engine command is required, such as: -- vllm serve MODEL")
    log_to_stderr("recover")
    with exit_on_error("llm-recover"):
        raise SystemExit(supervise(parsed.command, options.given_flags(parsed)))


@app.command()
def status(
    directory: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            "--recover-dir",
            envvar="LLM_RECOVER_DIR",
            help="The replica's directory. Not needed while only one replica runs.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a replica's engines and recoveries."""
    from llm_recover.cli.status import print_json, print_tables
    from llm_recover.supervisor.client import get_status, only_replica_status

    with exit_on_error("llm-recover"):
        current = get_status(directory.expanduser()) if directory else only_replica_status()
    (print_json if as_json else print_tables)(current)


@app.command()
def demo(
    engine: Annotated[str, typer.Option(help="The engine to run.")] = "vllm",
    model: Annotated[str, typer.Option(help="A small chat model.")] = DEMO_MODEL,
) -> None:
    """Start a model, kill its engine, and measure the gap."""
    from llm_recover.cli.demo import run_demo

    with exit_on_error("llm-recover"):
        run_demo(engine, model)
