"""What a replica has that outlives any one engine.

That is its `baseline`, its pinned `inputs`, its hold on the weights in `gms`, its `run_dir`, and
the `alerts` and `recoveries` that an operator sees.
"""
