"""Continues an answer on another engine.

An engine's API server writes down what its model produced and which events it made of that. The
journal travels to the gateway with the events. After a failure the gateway sends the request again
with the journal. The new server runs the old output through its own parsers, drops the events that
the client has, and lets its scheduler go on from the same tokens. An answer that is not streamed
has no events, so its journal travels ahead of it.

A plugin uses `journal` (`current_journal`, `Track`, `paced`) and `prompt.Prompt`. The API server
runs each request through `middleware.call_with_journal`, which answers with a `stream.FramedStream`
or a `whole.FramedWhole`. The gateway needs only `frames`.
"""
