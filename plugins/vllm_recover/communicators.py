"""How vLLM's ranks must talk to each other to be captured. It imports no part of vLLM."""

import argparse
from collections.abc import Sequence

from llm_recover.contract.communicators import NCCL_IN_A_JOB, NCCL_THAT_SUSPENDS, Communicators
from llm_recover.engine.serve_command import peek_all

_NO_SYMMETRIC_MEMORY = {
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_USE_NCCL_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "0",
    # The compiler's fused all-reduce uses FlashInfer regardless, and only this kind is released.
    "VLLM_FLASHINFER_ALLREDUCE_BACKEND": "trtllm",
}
_OVER_NCCL = "allgather_reducescatter"


def for_snapshots(engine_arguments: Sequence[str]) -> Communicators:
    args = peek_all(_parser(), engine_arguments)
    others = args.pipeline, args.data, args.prefill_context, args.decode_context
    if max(args.tensor, *others) == 1:
        return Communicators()
    if max(others) == 1 and not args.enable_expert_parallel:
        # As for vLLM's own checkpoints. `CudaWorker.recover_release` suspends the communicators.
        return Communicators(
            NCCL_THAT_SUSPENDS | _NO_SYMMETRIC_MEMORY,
            ["--disable-custom-all-reduce"],
            conflicting_flags=[args.custom_all_reduce] if args.custom_all_reduce else [],
        )
    # These layouts also use torch's communicators, which vLLM does not suspend.
    is_chosen = args.all2all_backend != "auto"
    is_over_nccl = not is_chosen or args.all2all_backend in (_OVER_NCCL, "naive")
    return Communicators(
        NCCL_IN_A_JOB | _NO_SYMMETRIC_MEMORY,
        [] if is_chosen else [f"--all2all-backend={_OVER_NCCL}"],
        needs_job=True,
        conflicting_flags=[] if is_over_nccl else [f"--all2all-backend {args.all2all_backend}"],
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, short in [
        ("tensor", "-tp"),
        ("pipeline", "-pp"),
        ("data", "-dp"),
        ("prefill_context", "-pcp"),
        ("decode_context", "-dcp"),
    ]:
        flag = f"--{name.replace('_', '-')}-parallel-size"
        parser.add_argument(flag, short, dest=name, type=int, default=1)
    for flag in ("-dpl", "-dpn", "-dpr", "-dpa", "-dpp", "-dpb", "-dc"):  # lest they pass for those
        parser.add_argument(flag)
    for flag in ("-dph", "-dpe", "-dpm"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--enable-expert-parallel", "-ep", action="store_true")
    parser.add_argument("--all2all-backend", default="auto")
    flag = "--no-disable-custom-all-reduce"
    parser.add_argument(flag, dest="custom_all_reduce", action="store_const", const=flag)
    return parser
