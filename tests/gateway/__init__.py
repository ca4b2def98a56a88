"""The gateway and resumed streams, with the scriptable engine."""
