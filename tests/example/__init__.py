"""The small engine of examples/."""
