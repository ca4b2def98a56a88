"""The small engine's plugin: the worked example of docs/adding-an-engine.md.

The supervisor loads `plugin.PLUGIN`. The engine calls `plugin.activate`, and then
`protected.serve`, which puts the other modules together.
"""
