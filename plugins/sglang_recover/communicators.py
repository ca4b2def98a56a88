"""How SGLang's ranks must talk to each other to be captured. It imports no part of SGLang.

SGLang has no call that suspends its communicators, so the driver must checkpoint what they share.
"""

import argparse
import os
from collections.abc import Callable, Sequence

from llm_recover.contract.communicators import NCCL_IN_A_JOB, Communicators
from llm_recover.engine.serve_command import peek_all

_NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"
_NO_SYMMETRIC_MEMORY = {
    "SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2": "0",  # the first version shares memory in the older way
    _NO_MULTICAST: "1",
}
_SIZES = (
    ("--tp-size", "--tensor-parallel-size", "--tp"),
    ("--pp-size", "--pipeline-parallel-size"),
    ("--dp-size", "--data-parallel-size"),
)
_CONFLICTING_SWITCHES = (
    "--enable-symm-mem",
    "--enable-torch-symm-mem",
    "--enable-nccl-nvls",
    "--enable-mscclpp",
)
_CONFLICTING_BACKENDS = (
    "--moe-a2a-backend",
    "--speculative-moe-a2a-backend",
    "--flashinfer-allreduce-fusion-backend",
)


def for_snapshots(engine_arguments: Sequence[str]) -> Communicators:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flags in _SIZES:
        parser.add_argument(*flags, dest=flags[0], type=int, default=1)
    for flag in _CONFLICTING_SWITCHES:
        parser.add_argument(flag, dest=flag, action="store_true")
    for flag in _CONFLICTING_BACKENDS:
        parser.add_argument(flag, dest=flag, default="none")
    given = vars(peek_all(parser, engine_arguments))
    if all(given[flags[0]] == 1 for flags in _SIZES):
        return Communicators()
    conflicts = [flag for flag in _CONFLICTING_SWITCHES if given[flag]]
    conflicts += [
        f"{flag} {given[flag]}" for flag in _CONFLICTING_BACKENDS if given[flag] != "none"
    ]
    return Communicators(
        NCCL_IN_A_JOB | _NO_SYMMETRIC_MEMORY,
        ["--enforce-disable-flashinfer-allreduce-fusion"],
        needs_job=True,
        conflicting_flags=conflicts,
    )


def create_gatherer(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Without multicast it would still share a buffer, and then gather over NCCL after all."""
    if os.environ.get(_NO_MULTICAST) == "1":
        kwargs["enabled"] = False
    original(*args, **kwargs)
