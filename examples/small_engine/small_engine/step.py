"""One step of the model. Every step has the same shape, whether it prefills or decodes.

A row holds a window of the last tokens of one request. Those that the cache already has are
simply computed again. That wastes arithmetic, and buys two things: one CUDA graph serves every
step, and a token meets the same kernels in any batch, and again when its stream is resumed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from small_engine.attention import Batch
from small_engine.cache import IDLE_SLOT

ROWS = 8
WINDOW = 16


class Row(NamedTuple):
    slot: int
    tokens: list[int]
    positions: list[int]

    @classmethod
    def ending_at(cls, end: int, tokens: Sequence[int], slot: int) -> "Row":
        """A window that would begin before the first token repeats that one."""
        positions = [max(position, 0) for position in range(end - WINDOW, end)]
        return cls(slot, [tokens[position] for position in positions], positions)


_IDLE_ROW = Row.ending_at(1, [0], IDLE_SLOT)


class Step:
    """It runs once when it is made, so the cache's idle slot must have memory by then."""

    def __init__(self, model: nn.Module, cache: torch.Tensor) -> None:
        self._model = model
        self._tokens = torch.zeros(ROWS, WINDOW, dtype=torch.long, device=cache.device)
        slots = torch.full((ROWS,), IDLE_SLOT, dtype=torch.long, device=cache.device)
        self._batch = Batch(cache, slots, torch.zeros_like(self._tokens))
        self._run = self._forward
        if cache.is_cuda:
            self._capture()
            self._run = self._replay
        self([])

    def __call__(self, rows: Sequence[Row]) -> torch.Tensor:
        """For each row, the log-probabilities of the token after it. They are on the CPU."""
        padding = [_IDLE_ROW] * (ROWS - len(rows))
        slots, tokens, positions = zip(*rows, *padding, strict=True)
        self._tokens.copy_(torch.tensor(tokens))
        self._batch.slots.copy_(torch.tensor(slots))
        self._batch.positions.copy_(torch.tensor(positions))
        return self._run().cpu()[: len(rows)]

    def _forward(self) -> torch.Tensor:
        with torch.no_grad():
            output = self._model(
                input_ids=self._tokens,
                position_ids=self._batch.positions,
                use_cache=False,
                logits_to_keep=1,
                batch=self._batch,
            )
        return torch.log_softmax(output.logits[:, 0], -1, dtype=torch.float32)

    def _capture(self) -> None:
        # cuDNN's attention builds a plan on first use, and would add that to every start.
        torch.backends.cuda.enable_cudnn_sdp(False)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._forward()  # cuBLAS sets itself up on first use, which a capture forbids
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._captured_output = self._forward()

    def _replay(self) -> torch.Tensor:
        self._graph.replay()
        return self._captured_output
