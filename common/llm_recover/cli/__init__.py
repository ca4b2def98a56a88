"""The `llm-recover` command."""
