"""What runs in an engine's API server.

A plugin implements `agent.Engine` and `adapters.AdapterHost`, adds `asgi.AgentMiddleware` and a
`route_keeper.RouteKeeper`, classes its `routes`, and reads files through `inputs.pin`. It gives
each request's id to `tickets.name_request`, and its Responses API to `responses.SharedResponses`.
"""
