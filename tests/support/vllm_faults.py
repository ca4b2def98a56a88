"""Inspects a vLLM worker, or breaks it. Load it with `--worker-extension-cls`.

After SIGUSR1 the next step raises. After SIGUSR2 it writes to the model's first parameter.
With EXIT_AFTER_LOADING set, the worker exits as soon as it has its model.
"""

import os
import signal

import torch
from vllm.v1.worker.gpu_worker import Worker

from tests.support.digests import digest


class Faults:
    def describe_parameters(self):
        return {
            name: [parameter.data_ptr(), parameter.nbytes, digest([parameter.data.cpu()])]
            for name, parameter in self.model_runner.get_model().named_parameters()
        }

    def describe_memory(self):
        return {
            "blocks": self.cache_config.num_gpu_blocks,
            "kv_bytes": self.model_runner.extensible_kv_cache.physical_bytes,
            "allocator_share": torch.cuda.get_per_process_memory_fraction(),
        }


def _raise(worker, *args, **kwargs):
    raise RuntimeError("an injected fault")


def _write(worker, *args, **kwargs):
    next(worker.model_runner.get_model().parameters()).data.fill_(0)
    raise AssertionError("the write to the weights went through")


signal.signal(signal.SIGUSR1, lambda *_: setattr(Worker, "execute_model", _raise))
signal.signal(signal.SIGUSR2, lambda *_: setattr(Worker, "execute_model", _write))

if "EXIT_AFTER_LOADING" in os.environ:
    Worker.get_kv_cache_layer_configs = lambda _: os._exit(0)
