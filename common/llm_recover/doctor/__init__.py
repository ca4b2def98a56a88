"""`llm-recover doctor`: which rungs of recovery this machine offers.

Outsiders use `report.examine` and `report.print_report`. The checks are in `software`, `host` and
`devices`, and each gives `findings`. `gpu_checks` and `self_test` are programs that `devices` runs.
"""
