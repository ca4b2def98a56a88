"""Says whether a command can be protected, without a GPU, the weights or a start."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from llm_recover import options
from llm_recover.contract.hosts import Hosts, is_loopback
from llm_recover.contract.inspection import Inspection, StepShape
from llm_recover.contract.plugin import plugin_for
from llm_recover.engine.rank import budget
from llm_recover.errors import RecoverError, UsageError
from llm_recover.servers.background import usable_gpus
from llm_recover.supervisor.hosts import trust
from llm_recover.system.console import printable
from llm_recover.system.units import MIB, format_bytes

_PROCESS_BYTES = 700 * MIB  # the mean of an engine's processes, most of it imported modules
_INSPECTION_SECONDS = 600
# The inspector needs no GPU and must not take one, and it downloads nothing.
_APART = {options.CPU_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


class ShadowCost(msgspec.Struct):
    """A rough estimate for one shadow, on this host."""

    host_bytes: int
    bytes_on_each_gpu: int | None  # None without the model's configuration


class Verdict(msgspec.Struct):
    can_be_protected: bool
    causes: list[str]
    unchecked: list[str]
    forced: list[str]
    shadow: ShadowCost | None


def check(command: Sequence[str], flags: Mapping[str, str]) -> Verdict:
    found = Inspection()
    chosen = options.Options()
    try:
        plugin = plugin_for(command)
        service = plugin.describe(command)
        is_installed = plugin.check_installation() is not None
        if is_installed and service.inspector:
            found = _inspect(service.inspector, command)
        elif is_installed:
            found.unchecked.append("the engine's own flags: its plugin cannot read them alone")
        else:
            found.unchecked.append("the engine's own flags: it is not installed beside llm-recover")
        chosen = options.resolve({**service.flags, **flags}, os.environ)
        service.check_snapshots(bool(chosen.snapshot_dir))
        communicators = service.communicators_for(chosen.captures_several_gpus)
        found.forced += [
            *communicators.arguments,
            *map("=".join, communicators.environment.items()),
        ]
        if service.hosts:
            found.unchecked += _check_hosts(service.hosts, chosen.peer_certificate)
    except UsageError as error:
        found.causes.append(str(error))
    if not found.causes and not usable_gpus():
        found.unchecked.append("whether a shadow fits on the GPUs: there is none here")
    shadow = None
    if found.processes:
        on_gpu = chosen.shadow_memory or _estimate_on_gpu(found.step)
        shadow = ShadowCost(found.processes * _PROCESS_BYTES, on_gpu)
    return Verdict(not found.causes, found.causes, found.unchecked, found.forced, shadow)


def print_verdict(verdict: Verdict) -> None:
    print(f"This command {'can' if verdict.can_be_protected else 'cannot'} be protected.")
    _print_list("Causes", verdict.causes)
    _print_list("Not checked", verdict.unchecked)
    if verdict.can_be_protected:
        _print_list("Recovery sets", verdict.forced)
    if verdict.can_be_protected and verdict.shadow:
        costs = [f"{format_bytes(verdict.shadow.host_bytes)} of host memory"]
        if verdict.shadow.bytes_on_each_gpu:
            costs.append(f"{format_bytes(verdict.shadow.bytes_on_each_gpu)} on each GPU")
        _print_list("A shadow costs roughly", costs)


def _check_hosts(hosts: Hosts, certificate: Path | None) -> list[str]:
    """Returns what it cannot check. The certificate may be given only where the command runs."""
    role = "leads" if hosts.seat.leads else "follows the leader"
    unchecked = [
        f"the other hosts: this is {hosts.seat.name}, and {role} at {hosts.leader_address}"
    ]
    if certificate and certificate.exists():
        trust.load(certificate)
    elif certificate:
        unchecked.append(f"the peer certificate {certificate}: it is not here")
    elif not is_loopback(hosts.leader_host):
        unchecked.append(f"the peer certificate: no start goes without one; {trust.REMEDY}")
    return unchecked


def _print_list(title: str, entries: Sequence[str]) -> None:
    if entries:
        print(f"\n{title}:")
    for entry in entries:
        print(f"  {printable(entry)}")


def _inspect(inspector: str, command: Sequence[str]) -> Inspection:
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "inspection.json")
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-m", inspector, report],
                input=msgspec.json.encode(command),
                env=os.environ | _APART,
                capture_output=True,
                timeout=_INSPECTION_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise RecoverError(f"the engine did not read its flags in {error.timeout} s") from error
        if report.exists():
            return msgspec.json.decode(report.read_bytes(), type=Inspection)
    last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if last_line.startswith(("ModuleNotFoundError", "ImportError", "FileNotFoundError")):
        return Inspection(unchecked=[f"the engine's own flags: {last_line}"])
    return Inspection(causes=[f"the engine itself does not take it: {last_line}"])


def _estimate_on_gpu(step: StepShape | None) -> int | None:
    """One layer's activations in 16 bits, and three copies of the logits in 32."""
    if step is None:
        return None
    activations = step.tokens * (4 * step.hidden_size + 3 * step.intermediate_size) * 2
    logits = 3 * step.requests * step.vocabulary_size * 4
    return budget.Footprint(budget.USUAL_CONTEXT_BYTES, activations + logits, 0).estimate
