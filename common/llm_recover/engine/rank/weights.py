"""How the ranks of an engine come by their weights: all of them load, or all of them attach.

Rank 0's lease decides for the whole engine, so that two engines can never each win some of the
write leases. Rank 0 also commits last: a model counts as committed only when all its ranks are.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from llm_recover.archive.weights import save
from llm_recover.contract import control
from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.plans import WeightsPlan
from llm_recover.engine.lifeline import Lifeline
from llm_recover.engine.rank.devices import claim_device
from llm_recover.errors import GmsError, RecoverError
from llm_recover.gms.client import Lease, server_for
from llm_recover.gms.fingerprint import files_identity, fingerprint
from llm_recover.gms.protocol import Want
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import SharedWeights
from llm_recover.pytorch.device.checksum import checksum
from llm_recover.pytorch.device.storage import device_name

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Checkpoint:
    label: str
    facts: Mapping[str, object]  # all else that decides the processed bytes
    find_files: Callable[[], Iterable[str]]  # none if the loader reads from elsewhere

    def identify_files(self) -> dict[str, str]:
        """By their real paths: an engine reads them through links, which differ by replica."""
        files = [Path(name).resolve() for name in self.find_files()]
        return {str(file): files_identity([file]) for file in files}


class RankWeights:
    """One rank's lease. `group` holds all ranks that divide one model, and runs on the CPU.

    An engine with several copies of the model has a group for each. It then gives each rank's
    `number` among all. Copies on the same devices come by the same sets.
    """

    def __init__(
        self,
        lifeline: Lifeline,
        checkpoint: Checkpoint,
        device: torch.device,
        group: dist.ProcessGroup,
        number: int | None = None,
    ) -> None:
        claim_device(lifeline, device_name(device))
        self.lifeline = lifeline
        self.device = device
        self._checkpoint = checkpoint
        self._group = group
        assignment = lifeline.assignment
        self._rank = dist.get_rank(group)
        self._number = self._rank if number is None else number
        self._socket = server_for(map(Path, assignment.gms_sockets), device_name(device))
        attach_only = assignment.is_shadow and not assignment.reload_weights
        attach_only &= not assignment.is_candidate
        if attach_only:
            # A replica keeps the weights that it started with, whatever happens on disk.
            inherited = assignment.plans[self._number].weights
            self._files = inherited.files
            source = inherited.source
        else:
            self._files = checkpoint.identify_files()
            source = self._source_of_last_command() or self._identify_source()
        self._identity = {**checkpoint.facts, "source": source, "rank": self._rank}
        self._label = f"{checkpoint.label}, rank {self._rank}"
        if attach_only:
            self.shared = self._open(Want.READ, 0)
        else:
            self.shared = self._open_together(assignment.timeout)
        self.plan = WeightsPlan(
            source=source,
            gms_socket=str(self._socket),
            key=self.shared.key,
            read_from_disk=self.shared.is_writer,
            label=self._label,
            files=self._files,
            host=assignment.host,
        )
        if self.shared.is_writer:
            lifeline.send(control.WritesWeights(self.shared.key))
        self.region = self.shared._region
        lifeline.hold_rank(lifeline.place, self)
        lifeline.before_suspend.append(self._detach)
        lifeline.after_resume.append(self._reattach)

    def commit(self, commit_own: Callable[[], None]) -> None:
        if self._checkpoint.identify_files() != self._files:
            raise RecoverError(f"the files of {self._checkpoint.label} changed while they loaded")
        if self._rank == 0:
            dist.barrier(self._group)
        commit_own()
        if self._rank != 0:
            dist.barrier(self._group)

    def checksum(self) -> str:
        slabs = [slab for _, slab in sorted(self.region.slabs.items())]
        return checksum([(slab.address, slab.size) for slab in slabs], self.device)

    def save(self, path: Path, compress: bool) -> Summary:
        return save(self.region, path, compress)

    def open_last_commands(self) -> WeightRegion:
        """For a candidate: the set that serves. The caller closes it."""
        plan = self.lifeline.assignment.plans[self._number].weights
        return WeightRegion(
            self.region.backend, Lease(Path(plan.gms_socket), plan.key, Want.READ, 0)
        )

    def _source_of_last_command(self) -> str | None:
        """For a candidate with the same files, which may so come by the set that serves."""
        assignment = self.lifeline.assignment
        if not assignment.is_candidate:
            return None
        if self._number >= len(assignment.plans):
            raise RecoverError("a reload cannot change the number of ranks")
        last = assignment.plans[self._number].weights
        return last.source if all(self.gather(self._files and self._files == last.files)) else None

    def _identify_source(self) -> str:
        """A fingerprint of rank 0's files and of every rank's device, the same in all ranks."""
        assignment = self.lifeline.assignment
        # A host that has joined anew has no record, and its files were compared with the leader's.
        recorded = assignment.plans[self._number].weights.files if assignment.is_shadow else {}
        if recorded and self._files != recorded and not assignment.is_candidate:
            raise RecoverError("the weight files are not those that this replica started with")
        if self._files and not assignment.reload_weights:
            files = ascii(sorted(self._files.items()))
        else:
            files = assignment.secret  # so that no set that GMS holds already can match
        files_by_rank, devices = zip(*self.gather((files, device_name(self.device))), strict=True)
        return fingerprint({"files": files_by_rank[0], "devices": devices})

    def _detach(self) -> None:
        self.region.detach()
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.empty_cache()

    def _reattach(self) -> None:
        """In a clone the plan may name another GMS, and another GPU under the same ordinal."""
        self.plan = self.lifeline.assignment.plans[self._number].weights
        self.region.attach(Lease(Path(self.plan.gms_socket), self.plan.key, Want.READ, 0))

    def _open_together(self, timeout: float) -> SharedWeights:
        """Read leases for all ranks, or write leases for all. Rank 0 takes its own first."""
        shared = self._open(Want.EITHER, timeout) if self._rank == 0 else None
        is_writer_by_rank = self.gather(shared is not None and shared.is_writer)
        if not is_writer_by_rank[0]:
            shared = shared or self._try_to_read()
            if all(self.gather(shared is not None)):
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
        return SharedWeights(
            self._socket, self._identity, self.device, want=want, timeout=timeout, label=self._label
        )

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's value, by rank. All ranks must call it."""
        values = [value] * dist.get_world_size(self._group)
        if len(values) > 1:
            dist.all_gather_object(values, value, self._group)
        return values
