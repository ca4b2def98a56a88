"""Runs every check, and prints the result as plain text that can be pasted."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from llm_recover import options
from llm_recover.contract.plans import RUNGS, Rung
from llm_recover.doctor import devices, host, software
from llm_recover.doctor.findings import Finding
from llm_recover.errors import UsageError
from llm_recover.system.console import printable

_RECOVERS_BY: dict[Rung, str] = {
    "shadow": "a parked engine takes over",
    "snapshot": "a saved engine is restored",
    "gms": "a new engine attaches to the resident weights",
    "cold": "a new engine loads the weights",
}


class Report(msgspec.Struct):
    version: str
    python: str
    findings: list[Finding]
    rungs: dict[Rung, bool]


async def examine(criu: Path | None) -> Report:
    on_cpu = False
    with suppress(UsageError):  # it is among the findings
        on_cpu = options.is_on(options.CPU_VARIABLE, os.environ)
    findings = [*software.check_engines(), *software.check_variables(), *host.check_kernel()]
    if all(f.result == "ok" for f in findings if f.check == "kernel"):  # or no child can be awaited
        findings += [f async for f in (devices.check_cpu() if on_cpu else devices.check_gpus())]
        findings += [f async for f in software.check_criu(criu)]
    findings += [*host.check_limits(), *host.check_cgroups()]
    rungs = {rung: not any(rung in finding.blocks for finding in findings) for rung in RUNGS}
    return Report(metadata.version("llm-recover"), platform.python_version(), findings, rungs)


def print_report(report: Report) -> None:
    print(f"llm-recover {report.version}, Python {report.python}\n")
    for finding in report.findings:
        print(f"{finding.result:8} {finding.check:17} {printable(finding.detail)}")
        if finding.remedy:
            print(f"{'':26} remedy: {printable(finding.remedy)}")
    print("\nRungs")
    for rung, is_offered in report.rungs.items():
        causes = ", ".join(dict.fromkeys(f.check for f in report.findings if rung in f.blocks))
        why = _RECOVERS_BY[rung] if is_offered else f"see above: {causes}"
        print(f"{'yes' if is_offered else 'no':8} {rung:17} {why}")
