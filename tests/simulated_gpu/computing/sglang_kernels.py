"""SGLang's kernels for a dense model, in torch on the CPU. They read and write its real KV cache.

Their parameters have SGLang's names. Pages hold one token, and attention is plain and causal.
"""

from contextlib import ExitStack

import torch

from .launches import Operand, describe, launch


def _kv_indices(
    requests,
    req_to_token_ptr,
    req_pool_indices_ptr,
    page_kernel_lens_ptr,
    kv_indptr,
    kv_indices_ptr,
    **_,
):
    rows, lengths = req_pool_indices_ptr[:requests], page_kernel_lens_ptr[:requests]
    for row, length, start in zip(
        rows.tolist(), lengths.tolist(), kv_indptr.tolist(), strict=False
    ):
        slots = req_to_token_ptr[row, :length]
        kv_indices_ptr[start : start + len(slots)] = slots


def _write_req_to_token(
    requests,
    req_to_token_ptr,
    req_pool_indices,
    prefix_tensors,
    pre_lens,
    extend_lens,
    out_cache_loc,
    **_,
):
    new_slots = out_cache_loc.split(extend_lens.tolist())
    for request in range(requests):
        row, cached = req_to_token_ptr[req_pool_indices[request].item()], pre_lens[request].item()
        row[cached : cached + len(new_slots[request])] = new_slots[request]
        if address := prefix_tensors[request].item():
            with ExitStack() as views:
                row[:cached] = Operand(address, torch.int64, (cached,), (1,), False).open(views)


def _positions(
    requests, positions, extend_start_loc, extend_prefix_lens, extend_seq_lens, has_prefix
):
    start = 0
    for request in range(requests):
        cached = extend_prefix_lens[request].item() if has_prefix else 0
        length = extend_seq_lens[request].item()
        positions[start : start + length] = torch.arange(cached, cached + length)
        extend_start_loc[request] = start
        start += length


def _gather_logit_bias(
    requests, entries_ptr, offsets_ptr, counts_ptr, rows_ptr, token_ids_ptr, value_bits_ptr, **_
):
    start = 0
    for request in range(requests):
        offset, count = offsets_ptr[request].item(), counts_ptr[request].item()
        gathered = slice(start, start + count)
        rows_ptr[gathered] = request
        token_ids_ptr[gathered] = entries_ptr[0, offset : offset + count]
        value_bits_ptr[gathered] = entries_ptr[1, offset : offset + count].view(
            value_bits_ptr.dtype
        )
        start += count


def _add_logit_bias(_programs, logits_ptr, rows_ptr, token_ids_ptr, values_ptr, **_):
    for row, token, value in zip(
        rows_ptr.tolist(), token_ids_ptr.tolist(), values_ptr.tolist(), strict=True
    ):
        logits_ptr[row, token] += value


def _row_logsumexp(_rows, x_ptr, out_max_ptr, out_log_sum_ptr, **_):
    out_max_ptr[:] = x_ptr.amax(1)
    out_log_sum_ptr[:] = (x_ptr - out_max_ptr[:, None]).exp().sum(1).log()


TRITON_STAND_INS = {
    "_gather_logit_bias_kernel": _gather_logit_bias,
    "_add_logit_bias_kernel": _add_logit_bias,
    "_row_logsumexp_kernel": _row_logsumexp,
    "create_flashinfer_kv_indices_triton": _kv_indices,
    "write_req_to_token_pool_triton": _write_req_to_token,
    "compute_position_kernel": _positions,
    "get_num_kv_splits_triton": lambda *args, **kwargs: None,  # only attention's kernels split
}


def extend(q, k, v, o, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices, *settings, **_):
    _mask, _is_causal, _mask_indptr, _longest, _k_scale, _v_scale, sm_scale = settings

    def kernel(on_host):
        q, k, v, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices = on_host["inputs"]
        for request in range(len(qo_indptr) - 1):
            new = slice(*qo_indptr[request : request + 2].tolist())
            cached = kv_indices[slice(*kv_indptr[request : request + 2].tolist())]
            keys = torch.cat([k_buffer[cached], k[new]])
            values = torch.cat([v_buffer[cached], v[new]])
            on_host["output"][new] = _attend(q[new], keys, values, sm_scale)

    inputs = q, k, v, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices
    launch(kernel, {"inputs": describe(inputs), "output": describe(o, is_written=True)})


def decode(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, *settings, **_):
    _logits, _lse, _splits, _most_splits, sm_scale, _k_scale, _v_scale = settings

    def kernel(on_host):
        q, k_buffer, v_buffer, kv_indptr, kv_indices = on_host["inputs"]
        for request in range(len(q)):
            new = slice(request, request + 1)
            cached = kv_indices[slice(*kv_indptr[request : request + 2].tolist())]
            on_host["output"][new] = _attend(q[new], k_buffer[cached], v_buffer[cached], sm_scale)

    inputs = q, k_buffer, v_buffer, kv_indptr, kv_indices
    launch(kernel, {"inputs": describe(inputs), "output": describe(o, is_written=True)})


def _attend(queries, keys, values, scale):
    """Each is tokens by heads by features. The queries are those of the last tokens."""
    if len(queries) == 0 or len(keys) == 0:  # padding
        return 0
    cached, mask = len(keys) - len(queries), None
    if cached:
        mask = queries.new_full((len(queries), len(keys)), -torch.inf).triu(cached + 1)
    heads = [tensor.transpose(0, 1)[None] for tensor in (queries, keys, values)]
    output, _ = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *heads, is_causal=not cached, attn_mask=mask, scale=scale
    )
    return output[0].transpose(0, 1)
