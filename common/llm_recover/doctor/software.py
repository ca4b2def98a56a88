"""The engines, our variables, and the programs that snapshots need."""

import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from llm_recover import options
from llm_recover.contract.plans import RUNGS
from llm_recover.contract.plugin import installed_plugins
from llm_recover.doctor.findings import Finding, from_error, ok, problem
from llm_recover.errors import UsageError
from llm_recover.snapshot.process import requirements


def check_engines() -> Iterator[Finding]:
    """Each installed engine's version, and the names that its plugin uses.

    One engine that cannot work costs no rung while another can.
    """
    usable: list[str] = []
    errors = []
    for plugin in installed_plugins().values():
        try:
            if installed := plugin.check_installation():
                usable.append(installed)
        except UsageError as error:
            errors.append(error)
    for name in usable:
        yield ok("engine", name)
    blocked_rungs = () if usable else RUNGS
    for refusal in errors:
        yield from_error("engine", refusal, blocked_rungs)
    if not usable and not errors:
        yield problem(
            "engine",
            "this Python environment has no engine",
            "install llm-recover into the environment that has vLLM or SGLang",
        )


def check_variables() -> Iterator[Finding]:
    try:
        options.resolve({}, os.environ)
        for switch in (options.ENABLE_VARIABLE, options.CPU_VARIABLE):
            options.is_on(switch, os.environ)
    except UsageError as error:
        yield problem("variables", str(error), "correct it, or unset it")


async def check_criu(chosen: Path | None) -> AsyncIterator[Finding]:
    program = None
    try:
        program, pasta = requirements.locate(chosen)
        yield ok("CRIU", f"{await requirements.version_of(program)} at {program}, and {pasta}")
    except UsageError as error:
        yield from_error("CRIU", error, ("snapshot",))
    try:
        requirements.require_root()
        if program:
            await requirements.require_kernel_support(program)
        yield ok("privileges", "root, and `criu check` passes" if program else "root")
    except UsageError as error:
        yield from_error("privileges", error, ("snapshot",))
