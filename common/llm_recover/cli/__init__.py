"""The `llm-recover` command.

Its entry point is `main.app`, which declares every subcommand. The other modules hold what a
subcommand parses or prints; the work itself is in `supervisor`, `doctor`, `drill` and `snapshot`.
"""
