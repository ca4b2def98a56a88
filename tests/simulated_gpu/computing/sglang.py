"""What SGLang needs beyond torch's operators to compute a dense model with Triton attention.

SGLang calls `register` as a plugin, through an entry point in tests/support.
"""

import os
import sys
from unittest import mock

# SGLang asks these whether it can use a kernel of its own, and otherwise uses torch's operators.
_OPTIONAL_KERNELS = [
    "sglang.kernels.ops.memory.small_copy.try_small_copy",
    "sglang.kernels.ops.memory.small_field_copy.small_field_copy_available",
    "sglang.kernels.ops.sampling.argmax_jit.can_argmax",
    "sglang.srt.layers.vocab_parallel_embedding.VocabParallelEmbedding._use_triton_embedding",
    "sglang.srt.mem_cache.memory_pool.can_use_store_cache",
]
_ATTENTION = "sglang.kernels.ops.attention"


def _never(*args, **kwargs):
    return False


def register():
    is_scheduler = "sglang.srt.managers.scheduler" in sys.modules
    if not is_scheduler or "SIMULATED_GPU_COMPUTES" not in os.environ:
        return
    from . import sglang_kernels as kernels
    from . import triton

    for name in _OPTIONAL_KERNELS:
        mock.patch(name, _never).start()
    mock.patch(f"{_ATTENTION}.extend_attention.extend_attention_fwd", kernels.extend).start()
    mock.patch(f"{_ATTENTION}.decode_attention.decode_attention_fwd", kernels.decode).start()
    triton.install(kernels.TRITON_STAND_INS)
