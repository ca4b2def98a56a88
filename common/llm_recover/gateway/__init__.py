"""The public port. It stays open while engines come and go.

Outsiders use `server.Gateway`, and tell its `upstream.Switch` which `upstream.Upstream` serves.

A request becomes an `exchange`, waits at the switch, and goes to the engine through `relay` or
`websocket`. If the engine fails, `server` sends it to the next, unless `isolation` finds that it
was the cause.
"""
