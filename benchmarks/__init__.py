"""Measurements against the stock engine in the same run."""
