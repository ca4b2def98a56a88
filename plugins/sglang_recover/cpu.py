"""Runs SGLang's ordinary wheel on a CPU, for trying and testing: `LLM_RECOVER_CPU=1`."""

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    # With `CPU`, SGLang would expect the CPU build of its kernels. Out of tree, it uses torch.
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False
