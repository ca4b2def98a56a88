"""A tiny engine whose failures are scripted: `python -m harness.scriptable_engine`.

It starts in a fraction of a second, has a server and a worker process, and uses the real lifeline,
agent, journal and GMS. A test scripts engine e2 by creating a file such as `e2.fail-promotion` in
the directory `--script`; `all.fail-promotion` scripts every engine.

With `--nodes` it has `parts` on several hosts, or with `--every-api` a whole server on each.

Tests use `command.MODULE`, `rank.WEIGHT_BYTES` and `stream.is_one_answer`.
"""
