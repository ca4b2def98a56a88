"""SGLang's real scheduler, as far as its models and their caches."""

import argparse
import sys
from contextlib import suppress

from tests.matrix.loaders import deep_gemm_layouts
from tests.matrix.loaders.forking import driver_left_alone
from tests.matrix.loaders.jit_kernels import JitKernels, skip_flashinfers_compiler

deep_gemm_layouts.install()
with driver_left_alone():
    from sglang.kernels.jit import utils

    utils.load_jit = lambda *args, **kwargs: JitKernels()
    skip_flashinfers_compiler()

    from sglang.srt.managers import scheduler
    from sglang.srt.models import registry  # noqa: F401
    from sglang.srt.server_args import PortArgs, ServerArgs

    from sglang_recover import hooks

    hooks.apply(hooks.for_scheduler())

_PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(_PARSER)
_FLAGS = [
    *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--grammar-backend", "none"),
    *("--context-length", "256", "--max-running-requests", "4", "--max-total-tokens", "4096"),
    *("--mem-fraction-static", "0.8"),
]


class LoadedError(BaseException):
    """SGLang's handlers let it pass."""


def prepare(arguments):
    pass


def load(arguments, computing):
    args = ServerArgs.from_cli_args(_PARSER.parse_args(["--model-path", *arguments, *_FLAGS]))
    args.resolve_once()
    args.check_server_args()
    models = []
    init_memory_pools = scheduler.Scheduler.init_memory_pools

    def init_and_stop(self):
        init_memory_pools(self)
        drafts = self.draft_worker._draft_model_runners() if self.draft_worker else []
        models.extend(runner.model for runner in (self.tp_worker.model_runner, *drafts))
        raise LoadedError

    scheduler.Scheduler.init_memory_pools = init_and_stop
    scheduler.publish(args, role="tokenizer")
    with suppress(LoadedError), computing():
        scheduler.run_scheduler_process(args, PortArgs.init_new(args), 0, 0, 0, None, None)
    return models


def cache_calls():
    """How a shadow parks the pools that SGLang built for these models, and is promoted."""
    pools = sys.modules["sglang_recover.rank.scheduler"]._rank.pools
    return pools.park, pools.back, pools.stock_bytes
