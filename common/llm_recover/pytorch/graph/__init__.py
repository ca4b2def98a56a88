"""Walks the Python objects that a model holds, and makes another process's model hold the same."""
