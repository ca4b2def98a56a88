"""A tiny engine whose failures are scripted: `python -m harness.scriptable_engine`."""
