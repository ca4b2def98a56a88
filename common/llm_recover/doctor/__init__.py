"""`llm-recover doctor`: which rungs of recovery this machine offers."""
