"""KV connectors: NIXL, offloading and LMCache.

An engine starts and proves itself without its connector, and makes it only when it is about to
serve. So a shadow has no host pool, no port and no registration, and no store sees a warm-up.

`kinds` lists those that work. `dormant` stands in until `kv.connection` makes the real one, under
the model's own `names`. `repeats` reads no peer's blocks twice.
"""
