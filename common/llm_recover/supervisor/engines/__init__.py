"""The supervisor's hold on each engine: its processes, their lifelines and their progress.

The rest of the supervisor uses `handle.EngineHandle`, and `suspension` for captures and clones.
"""
