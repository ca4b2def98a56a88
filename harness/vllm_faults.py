"""`harness.faults` in a vLLM worker. Load it with `--worker-extension-cls`.

With EXIT_AFTER_LOADING set, the worker exits as soon as it has its model. With
PAGE_CACHE_BYTES, the host's available memory is the device's free memory and that much more. With
FOR_OLDER_LMCACHE, a step has a field that LMCache 0.5.7 reads and vLLM has dropped.
"""

import os
from types import SimpleNamespace

import psutil
import torch
from vllm.v1.core.sched.output import CachedRequestData
from vllm.v1.worker.gpu_worker import Worker

from harness import faults, poison

_steps = []
_hits = []
_kv_graph = SimpleNamespace()


class Faults:
    def describe_steps(self):
        """The requests and the tokens of each of vLLM's own warm-up steps."""
        return _steps

    def describe_hits(self):
        """The tokens that each request so far has found in the prefix cache."""
        return _hits

    def describe_parameters(self):
        return faults.describe_parameters(self.model_runner.get_model())

    def describe_memory(self):
        kv = self.model_runner.extensible_kv_cache
        return {
            "blocks": self.cache_config.num_gpu_blocks,
            "kv_bytes": kv.physical_bytes_for(kv.num_committed_blocks),
            "allocator_share": torch.cuda.get_per_process_memory_fraction(),
        }

    def write_kv(self):
        """No simulated kernel writes there. Returns a digest of what `read_kv` should find."""
        written = [torch.randn(block.shape).to(block.dtype) for block in _probed_blocks(self)]
        for block, values in zip(_probed_blocks(self), written, strict=True):
            block.copy_(values)
        return faults.digest(written)

    def read_kv(self):
        """With KV_GRAPH set: through a graph that was captured in the warm-up."""
        _kv_graph.graph.replay()
        return faults.digest(copy.cpu() for copy in _kv_graph.copies)


def _probed_blocks(worker):
    """The first block that a request gets, and so one that every warm-up uses."""
    blocks = [layer[1] for layer in worker.model_runner.kv_caches]
    return [block.as_strided([block.numel()], [1]) for block in blocks]


def _warm_up_and_capture(worker, warm_up=Worker.compile_or_warm_up_model):
    _kv_graph.copies = [torch.empty_like(block) for block in _probed_blocks(worker)]
    _kv_graph.graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(_kv_graph.graph):
        for copy, block in zip(_kv_graph.copies, _probed_blocks(worker), strict=True):
            copy.copy_(block)
    return warm_up(worker)


def _execute_model(worker, step, execute=Worker.execute_model):
    if any("_warmup_" in request for request in step.num_scheduled_tokens):
        _steps.append([len(step.num_scheduled_tokens), step.total_num_scheduled_tokens])
    for request in step.scheduled_new_reqs:
        poison.raise_if_poisoned(request.prompt_token_ids or [])
        _hits.append(request.num_computed_tokens)
    faults.arm_on_signals()  # LLVM takes SIGUSR1 for itself when Triton first compiles
    faults.before_step(worker.model_runner.get_model())
    return execute(worker, step)


def _integrated_memory(host_memory=psutil.virtual_memory):
    available = torch.cuda.mem_get_info()[0] + int(os.environ["PAGE_CACHE_BYTES"])
    return host_memory()._replace(available=available)


Worker.execute_model = _execute_model
faults.arm_on_signals()
faults.stall_before_commit()
faults.corrupt_reader()
if "FOR_OLDER_LMCACHE" in os.environ:
    CachedRequestData.resumed_req_ids = frozenset()
if "EXIT_AFTER_LOADING" in os.environ:
    Worker.get_kv_cache_layer_configs = lambda _: os._exit(0)
if "KV_GRAPH" in os.environ:
    Worker.compile_or_warm_up_model = _warm_up_and_capture
if "PAGE_CACHE_BYTES" in os.environ:
    psutil.virtual_memory = _integrated_memory
