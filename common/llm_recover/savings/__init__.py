"""What shadows would have saved a fleet, by a replay of its own failures.

`trace` reads the file, `replay` does the sums, and `plot` draws them.
"""
