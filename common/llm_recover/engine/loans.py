"""Gathers a loan of KV memory as it arrives on a lifeline.

It comes that way because a new connection would need a descriptor, which the supervisor may lack.
"""

import queue

from llm_recover.contract import control
from llm_recover.errors import OutOfMemoryError, RecoverError

Loan = tuple[str, list[int]]  # the memory's id, and its descriptors
Part = control.KvLoan | control.Descriptors | control.Refused


class Loans:
    """For one borrower at a time."""

    def __init__(self) -> None:
        self._parts: queue.SimpleQueue[tuple[Part, list[int]]] = queue.SimpleQueue()

    def deliver(self, part: Part, descriptors: list[int]) -> None:
        self._parts.put((part, descriptors))

    def wait(self) -> Loan | None:
        """None if GMS cannot be reached. The supervisor has the deadline."""
        head, _ = self._parts.get()
        if isinstance(head, control.Refused):
            raise RecoverError(head.reason)
        assert isinstance(head, control.KvLoan)
        if head.shortage:
            raise OutOfMemoryError(head.shortage)
        descriptors: list[int] = []
        while len(descriptors) < head.allocations:
            descriptors += self._parts.get()[1]
        return (head.id, descriptors) if descriptors else None
