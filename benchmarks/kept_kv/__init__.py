"""The pause in streams whose engine is killed, with the KV cache kept and without.

`streams` kills an engine under some streams. `long_prompt` and `grid` are the two parts, which
fill `results`. `summary` holds those to their targets, and `plot` draws the grid.
"""
