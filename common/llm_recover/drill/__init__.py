"""`llm-recover drill`: one engine command, stock and then protected, killed under load.

Outsiders call `main.run_drill`, and print its `report.DrillReport`. It prepares the `command`, and
runs the `stock` half and the `protected` half. Both ask the same `questions`.
"""
