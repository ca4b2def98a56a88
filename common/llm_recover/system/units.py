"""Byte counts: rounding and display."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def format_bytes(count: int) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"
