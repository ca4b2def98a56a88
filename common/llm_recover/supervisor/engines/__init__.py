"""The supervisor's hold on each engine: its processes, their lifelines and their progress."""
