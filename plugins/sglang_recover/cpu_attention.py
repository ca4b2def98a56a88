"""SGLang's `torch_native` attention, in which a cached prefix saves time.

SGLang's own pads the queries to the whole sequence, so one new token costs as much as all. It
also reads a sliding window's pool with the slots of the full pool, which soon differ.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from typing_extensions import override


class CpuAttention(TorchNativeAttnBackend):
    @override
    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """The length of a request that only pads a batch, as under data-parallel attention."""
        return 1

    @override
    def _run_sdpa_forward_extend(
        self,
        query: Tensor,
        output: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        req_to_token: Tensor,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_prefix_lens: Tensor,
        extend_seq_lens: Tensor,
        encoder_lens: Tensor | None = None,
        **settings: Any,
    ) -> Tensor:
        req_to_token, req_pool_indices = self._slots(req_to_token, req_pool_indices, settings)
        if encoder_lens is not None or not settings["causal"] or not extend_prefix_lens.any():
            tensors = query, output, k_cache, v_cache, req_to_token, req_pool_indices
            lengths = seq_lens, extend_prefix_lens, extend_seq_lens, encoder_lens
            super()._run_sdpa_forward_extend(*tensors, *lengths, **settings)
            return output
        start = 0
        for row, length, count in zip(
            req_pool_indices.tolist(), seq_lens.tolist(), extend_seq_lens.tolist(), strict=True
        ):
            new = slice(start, start + count)
            slots = req_to_token[row, :length]
            parts = query[new], k_cache[slots], v_cache[slots]
            queries, keys, values = (part.to(query.dtype).transpose(0, 1)[None] for part in parts)
            attended = scaled_dot_product_attention(
                queries,
                keys,
                values,
                attn_mask=_visible(count, length, settings["sliding_window_size"]),
                scale=settings["scaling"],
                enable_gqa=settings["enable_gqa"],
            )
            output[new] = attended[0].transpose(0, 1)
            start += count
        return output

    @override
    def _run_sdpa_forward_decode(
        self,
        query: Tensor,
        output: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        req_to_token: Tensor,
        req_pool_indices: Tensor,
        *lengths: Tensor | None,
        **settings: Any,
    ) -> Tensor:
        slots = self._slots(req_to_token, req_pool_indices, settings)
        tensors = query, output, k_cache, v_cache, *slots
        super()._run_sdpa_forward_decode(*tensors, *lengths, **settings)
        return output

    def _slots(
        self, table: Tensor, rows: Tensor, settings: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """A table of the slots in this layer's pool, and the batch's rows in it."""
        if settings["sliding_window_size"] is None or not self.use_sliding_window_kv_pool:
            return table, rows
        translated = self.token_to_kv_pool.translate_loc_from_full_to_swa(table[rows])
        return translated, torch.arange(len(rows))


def _visible(count: int, length: int, window: int | None) -> Tensor:
    """For each of the last `count` tokens, which tokens it attends to."""
    cached = length - count
    visible = torch.ones(count, length, dtype=torch.bool).tril(cached)
    return visible if window is None else visible.triu(cached - window)
