"""What runs in SGLang's HTTP server."""
