"""What runs inside any engine. A plugin translates between this and its engine.

Every process calls `lifeline.join`. `server` is for the API server, where `server.agent.Engine` is
the interface that a plugin implements, and `rank` is for the processes that hold the model.
`serve_command`, `supervision` and `refusals` turn a serve command into a replica.
"""
