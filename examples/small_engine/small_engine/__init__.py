"""A small LLM server on transformers. All that it knows of recovery is in `recover`."""
