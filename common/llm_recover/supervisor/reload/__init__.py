"""The new command of a reload. `supervisor.reloading` has the steps, `policy.reloading` the rules.

- `preparation` makes the new command's launcher, or refuses it; `room` is one of its checks.
- `trial` is what the replica knows of a reload, and `comparison` finds what that changes.
"""
