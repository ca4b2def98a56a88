"""What runs in vLLM's API server.

vLLM loads `frontend.Middleware`, which starts the agent. The launcher calls `inputs.use_pinned`.
"""
