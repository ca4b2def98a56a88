"""How the ranks of an engine come by their weights: all of them load, or all of them attach.

Rank 0's lease decides for the whole engine, so that two engines can never each win some of the
write leases. Rank 0 also commits last: a model counts as committed only when all its ranks are.
"""

import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from llm_recover.engine.control import Assignment, WeightsPlan
from llm_recover.errors import GmsError, RecoverError
from llm_recover.gms.client import server_for
from llm_recover.gms.protocol import Want
from llm_recover.pytorch import SharedWeights
from llm_recover.pytorch.storage import device_name

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Checkpoint:
    label: str
    facts: Mapping[str, object]  # all else that decides the processed bytes
    identify: Callable[[], str | None]  # the files' identity, if it can be known


class RankWeights:
    """One rank's lease. `group` holds all ranks of the engine, and runs on the CPU."""

    def __init__(
        self,
        assignment: Assignment,
        checkpoint: Checkpoint,
        device: torch.device,
        group: dist.ProcessGroup,
    ) -> None:
        self._checkpoint, self.device, self._group = checkpoint, device, group
        self._rank = dist.get_rank(group)
        self._socket = server_for(map(Path, assignment.gms_sockets), device_name(device))
        attach_only = assignment.is_shadow and not assignment.reload_weights
        self._files = None if attach_only else checkpoint.identify()
        if attach_only:
            # A replica keeps the weights that it started with, whatever happens on disk.
            source = assignment.plans[self._rank].weights.source
        elif self._files is None or assignment.reload_weights:
            source = secrets.token_hex(16)  # shared with nobody else
        else:
            source = self._files
        sources, devices = zip(*self._gather((source, device_name(device))), strict=True)
        self._identity = {
            **checkpoint.facts,
            "source": sources[0],
            "devices": devices,
            "rank": self._rank,
        }
        self.shared = self._open(Want.READ, 0) if attach_only else self._agree(assignment.timeout)
        self.plan = WeightsPlan(
            sources[0], str(self._socket), self.shared.key, self.shared.is_writer
        )

    def publish(self, model: torch.nn.Module, metadata: Mapping[str, object]) -> None:
        if self._checkpoint.identify() != self._files:
            raise RecoverError(f"the files of {self._checkpoint.label} changed while they loaded")
        if self._rank == 0:
            dist.barrier(self._group)
        self.shared.publish(model, metadata)
        if self._rank != 0:
            dist.barrier(self._group)

    def _agree(self, timeout: float) -> SharedWeights:
        shared = self._open(Want.EITHER, timeout) if self._rank == 0 else None
        if not self._gather(shared is not None and shared.is_writer)[0]:
            shared = shared or self._try_to_read()
            if all(self._gather(shared is not None)):
                assert shared is not None
                return shared
            if shared:  # some ranks' sets were evicted, so the others are of no use
                shared.close()
            shared = self._open(Want.WRITE, timeout) if self._rank == 0 else None
            dist.barrier(self._group)
        return shared or self._open(Want.WRITE, timeout)

    def _try_to_read(self) -> SharedWeights | None:
        try:
            return self._open(Want.READ, 0)
        except GmsError as error:
            logger.warning("rank %d cannot attach, so all ranks load: %s", self._rank, error)
            return None

    def _open(self, want: Want, timeout: float) -> SharedWeights:
        label = f"{self._checkpoint.label}, rank {self._rank}"
        return SharedWeights(
            self._socket, self._identity, self.device, want=want, timeout=timeout, label=label
        )

    def _gather(self, value: _Value) -> list[_Value]:
        values = [value] * dist.get_world_size(self._group)
        if len(values) > 1:
            dist.all_gather_object(values, value, self._group)
        return values
