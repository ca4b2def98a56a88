"""The client's side of GMS, the GPU Memory Service. The server is the package `gms_server`.

- `protocol` has the messages, and `SetKey`, which names an allocation set.
- `client` has `Lease`, and `list_sets`, `evict`, `server_for` and `server_pid`.
- `fingerprint` makes a set's name from facts and files.
"""
