"""The engine core's part in a KV cache that outlives it. It runs beside vLLM's scheduler.

Begin with `takeover`. `rows` has the table's form, `recorder` keeps it true while the engine
serves, `checksummer` adds checksums to it, and `adoption` fills the next engine's prefix cache from
it. `pools` is how they reach the workers. `events` tells routers what the cache holds.
`connection` opens it to a KV connector, and `exposure` spares the blocks that a peer may read.
"""
