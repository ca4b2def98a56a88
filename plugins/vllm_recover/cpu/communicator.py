"""The two collectives that data-parallel experts need, and vLLM's CPU communicator lacks."""

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class UnevenCommunicator(CpuCommunicator):
    """`sizes` says how many rows each rank has. Without it they have equally many."""

    @override
    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, list):
            return [self._gather(tensor, dim, sizes) for tensor in input_]
        return self._gather(input_, dim, sizes)

    @override
    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        total = input_.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.device_group)
        shares = total.split(sizes or total.shape[dim] // self.world_size, dim)
        share: Tensor = shares[self.rank_in_group]
        return share

    def _gather(self, own: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        """Gloo gathers only equal shapes, so each rank adds its rows to zeros."""
        sizes = sizes or [own.shape[dim]] * self.world_size
        shape = list(own.shape)
        shape[dim] = sum(sizes)
        whole = own.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(own)
        dist.all_reduce(whole, group=self.device_group)
        return whole
