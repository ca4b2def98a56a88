"""Holds a failover's times and a shadow's costs to targets, with a baseline from the same run.

`samples` runs the measures, and `targets` judges them.
"""
