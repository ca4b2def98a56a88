"""A mixture-of-experts layer in plain torch, for running the engines on a CPU.

Neither engine's own CPU code skips the experts that another rank holds.
"""

import torch
from torch import Tensor
from torch.nn import functional


def mix_experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """This rank's share of the output of SiLU experts. A negative id is another rank's expert."""
    result = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, up = functional.linear(x[tokens], gate_up[expert]).chunk(2, dim=-1)
        output = functional.linear(functional.silu(gate) * up, down[expert])
        result.index_add_(0, tokens, output * weights[tokens, choices, None].to(x.dtype))
    return result
