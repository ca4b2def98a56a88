"""Which seats are free. No I/O."""

from collections.abc import Iterable
from itertools import groupby

from llm_recover.contract.hosts import Seat, name_of


def absent(leaders: Seat, followers: Iterable[Seat]) -> tuple[str, ...]:
    """Their names. Nobody knows how many data-parallel ranks an absent host has."""
    taken = {number for seat in (leaders, *followers) for number in seat.share}
    free = [number for number in range(leaders.total) if number not in taken]
    if leaders.unit == "node":
        return tuple(name_of("node", range(number, number + 1)) for number in free)
    runs = [list(run) for _, run in groupby(enumerate(free), lambda pair: pair[1] - pair[0])]
    return tuple(name_of(leaders.unit, range(run[0][1], run[-1][1] + 1)) for run in runs)


def overlap(one: Seat, other: Seat) -> bool:
    return max(one.first, other.first) < min(one.share.stop, other.share.stop)


def misfit(seat: Seat, leaders: Seat) -> str | None:
    """Why no follower can have this seat, if so."""
    if (seat.unit, seat.total) != (leaders.unit, leaders.total):
        return (
            f"it counts {seat.total} {seat.unit}s, and the leader {leaders.total} {leaders.unit}s"
        )
    if seat.count < 1 or seat.first < 0 or seat.share.stop > seat.total:
        return "it has no share of the model"
    if overlap(seat, leaders):
        return f"the leader is {leaders.name}"
    return None
