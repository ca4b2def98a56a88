"""The small engine's plugin: the worked example of docs/adding-an-engine.md."""
