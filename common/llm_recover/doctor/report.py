"""Runs every check, and prints the result as plain text that can be pasted."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from llm_recover import options
from llm_recover.contract.plans import RUNGS, Rung
from llm_recover.doctor import devices, host, peers, software
from llm_recover.doctor.findings import Finding
from llm_recover.errors import UsageError
from llm_recover.system.console import printable

_RECOVERS_BY: dict[Rung, str] = {
    "shadow": "a parked engine takes over",
    "snapshot": "a saved engine is restored",
    "gms": "a new engine attaches to the resident weights",
    "cold": "a new engine loads the weights",
}


class DoctorReport(msgspec.Struct):
    version: str
    python: str
    findings: list[Finding]
    rungs: dict[Rung, bool]


async def examine(criu: Path | None, peer_certificate: Path | None = None) -> DoctorReport:
    on_cpu = False
    with suppress(UsageError):  # `check_variables` reports a bad value
        on_cpu = options.is_on(options.CPU_VARIABLE, os.environ)
    findings = [*software.check_engines(), *software.check_variables()]
    kernel = host.check_kernel()
    findings.append(kernel)
    if kernel.result == "ok":  # these checks wait for child processes, which needs pidfds
        device_checks = devices.check_cpu() if on_cpu else devices.check_gpus()
        findings += [finding async for finding in device_checks]
        findings += [finding async for finding in software.check_criu(criu)]
    findings += [*host.check_limits(), *host.check_cgroups()]
    if peer_certificate:
        findings += peers.check_all(peer_certificate)
    rungs = {rung: not _checks_that_block(rung, findings) for rung in RUNGS}
    return DoctorReport(metadata.version("llm-recover"), platform.python_version(), findings, rungs)


def print_report(report: DoctorReport) -> None:
    print(f"llm-recover {report.version}, Python {report.python}\n")
    for finding in report.findings:
        print(f"{finding.result:8} {finding.check:17} {printable(finding.detail)}")
        if finding.remedy:
            print(f"{'':26} remedy: {printable(finding.remedy)}")
    print("\nRungs")
    for rung, is_offered in report.rungs.items():
        causes = ", ".join(_checks_that_block(rung, report.findings))
        why = _RECOVERS_BY[rung] if is_offered else f"see above: {causes}"
        print(f"{'yes' if is_offered else 'no':8} {rung:17} {why}")


def _checks_that_block(rung: Rung, findings: list[Finding]) -> list[str]:
    checks = [finding.check for finding in findings if rung in finding.blocks]
    return list(dict.fromkeys(checks))  # each once, in their order
