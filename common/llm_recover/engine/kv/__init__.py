"""A KV cache that outlives its engine. docs/kv-cache.md has the invariants.

The supervisor lends the pages and the table to one engine at a time, and to the next only when
nothing of the last can write any more. So a borrower needs no lock, and waits for nobody.

- `pages`: `KvPages` maps one rank's pool.
- `table`: `KvTable` says which blocks of the pools are complete, and under which keys.
- `checksums`: `block_checksums` shows whether a block is as it was when it was sealed.
"""
