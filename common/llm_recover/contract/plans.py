"""What the first engine settles for every later one."""

from typing import Any, Literal

from msgspec import Struct

from llm_recover.gms.protocol import SetKey

Source = Literal["snapshot", "gms", "cold"]


class WeightsPlan(Struct, frozen=True):
    source: str  # stands for the checkpoint and the devices that it was first loaded on
    gms_socket: str
    key: SetKey
    read_from_disk: bool
    label: str = ""
    files: dict[str, str] = {}  # the identity of each weight file; empty if that cannot be known
    host: str = ""  # the name of the one that has them, if there are several


class KvPlan(Struct, frozen=True):
    available_bytes: int  # what the engine's KV planner is told is free
    blocks: int
    shadow_allocator_limit: int = 0  # caps on torch's allocator, on a GPU
    serving_allocator_limit: int = 0
    bytes_with_state: int = 0  # what a hybrid model's recurrent state was sized from
    measurements: dict[str, Any] = {}  # whatever else the engine would otherwise measure anew
    shadow_bytes: int = 0  # each shadow's budget, on a GPU
    kv_bytes: int = 0
    kv_bytes_alone: int = 0  # what the cache would have without shadows


class RankPlan(Struct, frozen=True):
    """What one rank of the first engine settled, for the same rank of every later engine."""

    weights: WeightsPlan
    kv: KvPlan


Rung = Literal["shadow"] | Source
RUNGS: tuple[Rung, ...] = ("shadow", "snapshot", "gms", "cold")
