"""Between torch's storages and allocator and the memory of a device.

- `storage` has `storage_at`, `repoint` and `device_name`. `torch_2_11` serves it on that version.
- `pool` and `staging` send torch's allocations to GMS and to pinned host memory.
- `addresses` finds the addresses that tensors hold, and rewrites them.
- `checksum` has `checksum`, of device memory.
"""
