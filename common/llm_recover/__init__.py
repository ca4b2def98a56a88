"""Fast recovery for LLM serving. The library's public names are in `llm_recover.pytorch`."""
