"""`llm-recover drill`: one engine command, stock and then protected, killed under load."""
