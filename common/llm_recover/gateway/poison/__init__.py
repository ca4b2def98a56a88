"""Finds the request that crashes engine after engine. The rules are in `policy.poison`.

The `inquiry` lasts as long as the gateway, and knows requests by their `digest`. Each engine has an
`entrance`, which admits the suspects in turns.
"""
