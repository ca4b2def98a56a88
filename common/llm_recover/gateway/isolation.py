"""Finds the request that kills engine after engine, and spares those that were beside it.

A request becomes a suspect when two engines fail under it. On the next engine the suspects take
turns, in groups, while other requests go on as usual. If that engine fails too, the group whose
turn it was stays under suspicion and all others are cleared. A request that is the only suspect in
an engine when it fails is refused.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field

STRIKES_OF_A_SUSPECT = 2
# Whatever else happens. Fewer than the crashes in a row that end a replica.
MAX_FAILURES = 7
# So often, new output clears a stream. One that crashes engines between its tokens is caught later.
FORGIVEN_FAILURES = 3
# Output after so long on one engine wipes the record.
CALM_SECONDS = 60
# A turn may last as long as the last engine lived, so that there must not be many.
MAX_TURNS = 8


@dataclass(eq=False)
class Record:
    arrived_at: float = field(default_factory=time.monotonic)
    sent_at: float = 0
    last_run_seconds: float = 0
    failures: int = 0
    strikes: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= STRIKES_OF_A_SUSPECT


class Suspects:
    """The suspects of one engine."""

    def __init__(self) -> None:
        self._waiting: dict[Record, asyncio.Event] = {}
        self._on_trial: set[Record] = set()
        self._survivors: set[Record] = set()  # their turn has passed, and they still run
        self._turns_left = MAX_TURNS
        self._next_turn: asyncio.TimerHandle | None = None
        self._has_failed = False

    async def wait_for_turn(self, record: Record) -> None:
        """Call `leave` afterwards, whatever happens."""
        if record.is_suspect and not self._has_failed:
            turn = self._waiting[record] = asyncio.Event()
            if self._next_turn is None:
                self._begin_turn_after(0)  # the others are waking up in the same round
            await turn.wait()
        record.sent_at = time.monotonic()

    def progressed(self, record: Record) -> None:
        if not record.failures:
            return
        if time.monotonic() - record.sent_at > CALM_SECONDS:
            record.failures = 0
        if record.failures <= FORGIVEN_FAILURES:
            record.strikes = 0
            self.leave(record)

    def leave(self, record: Record) -> None:
        if self._has_failed:  # the verdicts rest on who was there
            return
        self._waiting.pop(record, None)
        self._survivors.discard(record)
        if record in self._on_trial:
            self._on_trial.remove(record)
            if not self._on_trial:
                self._begin_turn_after(0)

    def engine_failed(self) -> None:
        self._has_failed = True
        if self._next_turn:
            self._next_turn.cancel()
        for record, turn in self._waiting.items():
            if self._on_trial:
                record.strikes = 0
            turn.set()

    def convicts(self, record: Record) -> bool:
        """For a request that was in the engine when it failed: whether to refuse it."""
        record.failures += 1
        record.last_run_seconds = time.monotonic() - record.sent_at
        cleared = record in self._survivors and self._on_trial
        record.strikes = 0 if cleared else record.strikes + 1
        return self._on_trial | self._survivors == {record} or record.failures >= MAX_FAILURES

    def _begin_turn_after(self, seconds: float) -> None:
        if self._next_turn:
            self._next_turn.cancel()
        self._next_turn = asyncio.get_running_loop().call_later(seconds, self._begin_turn)

    def _begin_turn(self) -> None:
        self._survivors |= self._on_trial
        self._next_turn = None
        # Most often it is the newest request that an engine cannot bear, so that goes first, alone.
        line = sorted(self._waiting, key=lambda r: (r.strikes, r.arrived_at), reverse=True)
        size = 1 if self._turns_left == MAX_TURNS else math.ceil(len(line) / self._turns_left)
        self._turns_left = max(self._turns_left - 1, 1)
        self._on_trial = set(line[:size])
        for record in line[:size]:
            self._waiting.pop(record).set()
        if self._on_trial:
            self._begin_turn_after(1 + 1.5 * max(r.last_run_seconds for r in self._on_trial))
