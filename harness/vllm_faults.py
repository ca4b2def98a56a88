"""`harness.faults` in a vLLM worker. Load it with `--worker-extension-cls`.

With EXIT_AFTER_LOADING set, the worker exits as soon as it has its model. With
PAGE_CACHE_BYTES, the host's available memory is the device's free memory and that much more.
"""

import os

import psutil
import torch
from vllm.v1.worker.gpu_worker import Worker

from harness import faults, poison

_steps = []


class Faults:
    def describe_steps(self):
        """The requests and the tokens of each of vLLM's own warm-up steps."""
        return _steps

    def describe_parameters(self):
        return faults.describe_parameters(self.model_runner.get_model())

    def describe_memory(self):
        return {
            "blocks": self.cache_config.num_gpu_blocks,
            "kv_bytes": self.model_runner.extensible_kv_cache.physical_bytes,
            "allocator_share": torch.cuda.get_per_process_memory_fraction(),
        }


def _execute_model(worker, step, execute=Worker.execute_model):
    if any("_warmup_" in request for request in step.num_scheduled_tokens):
        _steps.append([len(step.num_scheduled_tokens), step.total_num_scheduled_tokens])
    for request in step.scheduled_new_reqs:
        poison.raise_if_poisoned(request.prompt_token_ids or [])
    faults.before_step(worker.model_runner.get_model())
    return execute(worker, step)


def _integrated_memory(host_memory=psutil.virtual_memory):
    available = torch.cuda.mem_get_info()[0] + int(os.environ["PAGE_CACHE_BYTES"])
    return host_memory()._replace(available=available)


Worker.execute_model = _execute_model
faults.arm_on_signals()
faults.stall_before_commit()
faults.corrupt_reader()
if "EXIT_AFTER_LOADING" in os.environ:
    Worker.get_kv_cache_layer_configs = lambda _: os._exit(0)
if "PAGE_CACHE_BYTES" in os.environ:
    psutil.virtual_memory = _integrated_memory
