"""The operations that one process offers, and where each runs. None holds up the lifeline."""

import asyncio
import faulthandler
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, TypeVar

from llm_recover.contract import operations
from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.operations import Operation
from llm_recover.contract.plans import WeightsPlan
from llm_recover.contract.roles import Place
from llm_recover.errors import ProtocolError

OperationT = TypeVar("OperationT", bound=Operation[Any])


class HeldWeights(Protocol):
    """One rank's weights. These calls come in a thread of their own, even while it serves."""

    plan: WeightsPlan

    def checksum(self) -> str: ...

    def save(self, path: Path, compress: bool) -> Summary: ...


class Offers:
    def __init__(self) -> None:
        self.ranks: dict[Place, HeldWeights] = {}
        self._starters: dict[type, Callable[[Any], Future[Any]]] = {}
        self._add_in_thread(operations.Checksum, self._checksum)
        self._add_in_thread(operations.SaveWeights, self._save_weights)
        self._add_in_thread(operations.Stacks, _stacks)

    def add_on_loop(
        self, kind: type[OperationT], work: Callable[[OperationT], Coroutine[Any, Any, object]]
    ) -> None:
        """On the caller's event loop."""
        loop = asyncio.get_running_loop()

        def start(operation: OperationT) -> Future[object]:
            return asyncio.run_coroutine_threadsafe(work(operation), loop)

        self._starters[kind] = start

    def start(self, operation: Operation[Any]) -> Future[Any]:
        if starter := self._starters.get(type(operation)):
            return starter(operation)
        refusal: Future[None] = Future()
        refusal.set_exception(ProtocolError("this process does not offer it"))
        return refusal

    def _add_in_thread(self, kind: type[OperationT], work: Callable[[OperationT], object]) -> None:
        def run(operation: OperationT, outcome: Future[object]) -> None:
            try:
                outcome.set_result(work(operation))
            except Exception as error:
                outcome.set_exception(error)

        def start(operation: OperationT) -> Future[object]:
            outcome: Future[object] = Future()
            threading.Thread(target=run, args=[operation, outcome], daemon=True).start()
            return outcome

        self._starters[kind] = start

    def _checksum(self, operation: operations.Checksum) -> str:
        return self._weights_of(operation.rank).checksum()

    def _save_weights(self, operation: operations.SaveWeights) -> Summary:
        return self._weights_of(operation.rank).save(Path(operation.path), operation.compress)

    def _weights_of(self, rank: Place) -> HeldWeights:
        if rank not in self.ranks:
            raise ProtocolError(f"this process does not hold {rank}")
        return self.ranks[rank]


def _stacks(_: operations.Stacks) -> str:
    """Not printed here: all processes share one pipe, where their stacks would be shuffled."""
    with os.fdopen(os.memfd_create("stacks"), "w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read()
