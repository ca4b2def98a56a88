"""Keeps the KV cache while engines come and go.

- `lender`: `KvLender` lends the pools and their tables to the engine that the policy names.
- `fence`: `Fence` finds out when nothing of a killed borrower can write any more.
- `gpu_memory`: `GpuMemory` follows the memory in use on each GPU, which is the fence's evidence.
"""
