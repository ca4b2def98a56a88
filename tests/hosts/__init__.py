"""A replica over several hosts, with the scriptable engine."""
