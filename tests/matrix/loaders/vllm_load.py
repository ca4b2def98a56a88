"""vLLM's real CUDA worker, as far as its models, or its KV cache."""

import functools
import importlib
import json
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

from vllm import ModelRegistry
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from llm_recover.contract.plans import KvPlan
from llm_recover.system.units import GIB
from tests.matrix.loaders.forking import driver_left_alone
from tests.matrix.loaders.jit_kernels import skip_flashinfers_compiler
from vllm_recover.config import create_engine_config
from vllm_recover.rank.cuda_worker import CudaWorker

_PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
_FLAGS = ["--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "4"]
_executors = []


class PlannedError(Exception):
    """The cache exists, and the warm-up would need kernels."""


def prepare(arguments):
    """Otherwise vLLM would inspect the model's class in a new process, and each fork import it."""
    (name,) = json.loads(Path(arguments[0], "config.json").read_text())["architectures"]
    if module := getattr(ModelRegistry.models[name], "module_name", None):
        class_name = ModelRegistry.models[name].class_name
        with driver_left_alone():
            model_class = getattr(importlib.import_module(module), class_name)
        ModelRegistry.register_model(name, model_class)
    importlib.import_module("vllm.v1.worker.gpu.model_runner")


def load(arguments, computing):
    skip_flashinfers_compiler()
    args = EngineArgs.from_cli_args(_PARSER.parse_args(["--model", *arguments, *_FLAGS]))
    config = create_engine_config(EngineArgs.create_engine_config, args)
    load_model = CudaWorker.load_model

    @functools.wraps(load_model)
    def load_and_compute(*args, **kwargs):
        with computing():
            load_model(*args, **kwargs)

    CudaWorker.load_model = load_and_compute
    _executors.append(UniProcExecutor(config))
    runner = _executors[0].driver_worker.worker.model_runner
    return list(filter(None, [runner.get_model(), runner.get_draft_model()]))


def cache_calls():
    """How a shadow parks the cache that vLLM plans for these models, and is promoted."""
    (executor,) = _executors
    worker = executor.driver_worker.worker
    executor.determine_available_memory = lambda: [GIB]
    executor.compile_or_warm_up_model = Mock(side_effect=PlannedError)
    core = Mock(model_executor=executor)
    with suppress(PlannedError):
        EngineCore._initialize_kv_caches(core, executor.vllm_config)
    blocks = worker.model_runner.kv_cache_config.num_blocks
    worker.inherited = KvPlan(GIB, blocks, serving_allocator_limit=GIB)
    worker.extend_kv_cache(blocks)
    planned = worker.model_runner.kv_cache_config.kv_cache_tensors[0].size
    return worker.recover_park, lambda: worker.recover_map_kv(0), planned
