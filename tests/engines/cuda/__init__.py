"""The real engines on the simulated GPU."""
