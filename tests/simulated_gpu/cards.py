"""The kinds of card that can be simulated. Engines choose kernels and default sizes from these."""

from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    multiprocessors: int
    shared_bytes_per_multiprocessor: int
    l2_bytes: int


SMALL = Card("Simulated GPU", (8, 0), 4 * GIB, 108, 164 * KIB, 40 * MIB)
A100 = Card("Simulated NVIDIA A100-SXM4-80GB", (8, 0), 80 * GIB, 108, 164 * KIB, 40 * MIB)
H100 = Card("Simulated NVIDIA H100 80GB HBM3", (9, 0), 80 * GIB, 132, 228 * KIB, 50 * MIB)
B200 = Card("Simulated NVIDIA B200", (10, 0), 179 * GIB, 148, 228 * KIB, 126 * MIB)
