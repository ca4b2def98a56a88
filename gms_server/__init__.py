"""GMS, the GPU Memory Service: it owns weight pages so that they outlive an engine.

It is a program, `gms-server`, and exports nothing; clients use `llm_recover.gms`. `cli` starts
`server`, which runs a `session` for each connection. Sessions share the `store` of allocation sets.
Begin with `leases`, which has the rules.
"""
