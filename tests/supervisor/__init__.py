"""The supervisor, with the scriptable engine."""
