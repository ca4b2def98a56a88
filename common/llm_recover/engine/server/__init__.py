"""What runs in an engine's API server."""
