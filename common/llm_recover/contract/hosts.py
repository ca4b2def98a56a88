"""A replica over several hosts, as one host's command describes it."""

import ipaddress
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from llm_recover.errors import UsageError

# What the stock command has on its HTTP port.
Front = Literal["api", "health", "nothing"]


class Seat(Struct, frozen=True):
    """One host's share of the replica. The hosts are complete when their shares add up."""

    unit: Literal["node", "DP rank"]
    first: int
    count: int  # 0 for a leader that has only API servers
    total: int
    front: Front

    @property
    def share(self) -> range:
        return range(self.first, self.first + self.count)

    @property
    def name(self) -> str:
        return name_of(self.unit, self.share)

    @property
    def has_api(self) -> bool:
        return self.front == "api"

    @property
    def has_port(self) -> bool:
        return self.front != "nothing"

    @property
    def leads(self) -> bool:
        return self.first == 0 and self.has_api


def name_of(unit: str, share: range) -> str:
    if not share:
        return "the API host"
    return f"{unit} {share[0]}" if len(share) == 1 else f"{unit}s {share[0]}-{share[-1]}"


class Hosts(Struct, frozen=True):
    seat: Seat
    leader_host: str
    leader_port: int
    own_flags: frozenset[str] = frozenset()  # those that may differ from host to host

    def __post_init__(self) -> None:
        seat = self.seat
        if seat.first < 0 or seat.count < 0 or seat.share.stop > seat.total:
            raise UsageError(f"this host is to be {seat.name}, of {seat.total} that count from 0")
        if not 0 < self.leader_port < 1 << 16:
            raise UsageError(f"the hosts cannot meet on the port {self.leader_port}")

    @property
    def leader_address(self) -> str:
        return address_of(self.leader_host, self.leader_port)


class Rendezvous(Struct, frozen=True):
    """Where the parts of one engine meet, in place of the address on their command."""

    seat: Seat  # of the host that is told this
    leader_host: str
    first_port: int  # of a block of `ports.BLOCK`


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """By its spelling. A machine's own name may resolve to loopback there, and nowhere else."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
