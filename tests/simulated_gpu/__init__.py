"""A simulated GPU, on which the real CUDA builds of the bindings, torch and vLLM run.

One preloaded library stands in for the CUDA driver, the runtime, cuBLAS and NVML. Device memory
is sparse files. Copies, memsets and a few kernels take effect; every other kernel does nothing.
"""

from .cards import A100, B200, H100, Card
from .gpu import CheckpointCall, Mapping, SimulatedGpu

__all__ = ["A100", "B200", "H100", "Card", "CheckpointCall", "Mapping", "SimulatedGpu"]
