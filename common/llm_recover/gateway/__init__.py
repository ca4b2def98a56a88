"""The public port. It stays open while engines come and go.

Outsiders use `server.Gateway`, and tell it which `upstream.Upstream` serves.

A request comes over a `connection`, and becomes an `exchange`. `delivery` has it wait at the
`switch`, and passes it to the engine through `relay` or `websocket`. If the engine fails, it goes
to the next, unless `poison` finds that it was the cause.
"""
