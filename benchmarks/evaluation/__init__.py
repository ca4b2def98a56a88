"""Every way of recovering, side by side: on a CPU or on GPUs, with any model.

`ladder` and `under_load` measure, `results` is what they find, and `summary` and `plots` show it.
"""
