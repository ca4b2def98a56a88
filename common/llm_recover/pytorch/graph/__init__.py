"""Walks the Python objects that a model holds, and makes another process's model hold the same.

A thing "travels" if the writer describes it in the manifest and a reader makes it from that.

- `reach` finds each object by its `ObjectPath`. `ExistingObjects` tells what is not the model's.
- `outline` describes in the writer what travels, with the help of `names` and `values`.
- `restore` applies that in a reader, or raises `MismatchError`.
- `ignore_writes` lets an engine's code run again on weights that are read-only.
"""
