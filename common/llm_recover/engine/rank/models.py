"""Gives a rank each of its models in turn: the target, and then any draft model.

The writer loads and publishes them. A reader rebuilds each on the meta device and attaches to it,
which reads no file. Where that cannot give the writer's model, it runs the ordinary loader again in
host memory, and exchanges the weights for the committed ones. The writer of a reload loads there
too, and shares what it can with the set that serves.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from llm_recover.contract import control
from llm_recover.engine.rank.weights import RankWeights
from llm_recover.errors import RebuildError, RecoverError
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch.graph import restore
from llm_recover.pytorch.graph.reach import ExistingObjects
from llm_recover.pytorch.reader import ModelReader
from llm_recover.pytorch.successor import SuccessorWriter
from llm_recover.pytorch.writer import ModelWriter
from llm_recover.system import host_memory
from llm_recover.system.units import MIB, format_bytes

# A second load may need more than the first one's peak, since the allocator may choose differently.
_STAGING_MARGIN = 1.15
_STAGING_SLACK = 64 * MIB


class ModelSource(Protocol):
    """An engine's ways of making one model."""

    def load(self, on_built: Callable[[nn.Module], None]) -> nn.Module:
        """The ordinary way. `on_built` is for the model before its weights are loaded."""

    def metadata(self, model: nn.Module) -> Mapping[str, object]:
        """What `rebuild` will find in the reader's metadata."""

    def rebuild(self, reader: ModelReader, older: ExistingObjects) -> nn.Module:
        """Build on the meta device and attach. A failure must leave nothing registered."""


@contextmanager
def undone_on_failure(*registries: dict[Any, Any] | list[Any]) -> Iterator[None]:
    """For those of an engine's lists and dicts that building a model adds to."""
    lengths = list(map(len, registries))
    try:
        yield
    except Exception:
        for registry, length in zip(registries, lengths, strict=True):
            for _ in range(len(registry) - length):
                if isinstance(registry, list):
                    registry.pop()
                else:
                    registry.popitem()
        raise


class Models:
    def __init__(self, weights: RankWeights, run_loader: bool, logger: logging.Logger) -> None:
        self._weights = weights
        self._run_loader = run_loader
        self._logger = logger
        self._writer: ModelWriter | None = None
        self._serving: WeightRegion | None = None
        if weights.shared.is_writer and weights.lifeline.assignment.is_candidate:
            self._serving = weights.open_last_commands()
            most_pinned = host_memory.available_bytes() // len(weights.gather(None))
            self._writer = SuccessorWriter(
                weights.region, weights.device, self._serving, most_pinned, self._require_room
            )
        elif weights.shared.is_writer:
            self._writer = ModelWriter(weights.region, weights.device)
        self._count = 0

    def next(self, source: ModelSource) -> nn.Module:
        self._count += 1
        if self._writer and self._serving:  # the operator is waiting for the cause of a failure
            with self._weights.lifeline.failures_reported():
                return self._write(self._writer, source)
        if self._writer:
            return self._write(self._writer, source)
        with self._weights.lifeline.failures_reported():
            return self._read(source)

    def finish(self) -> None:
        """After the last model."""
        if not self._count:
            raise RecoverError("the engine did not ask for a loader, so nothing can be shared")
        if self._writer:
            self._weights.commit(self._writer.commit)
        if self._serving and isinstance(self._writer, SuccessorWriter):
            self._serving.close()
            shared = format_bytes(self._writer.shared_bytes)
            self._logger.info("Sharing %s of equal weights with the engine that serves", shared)
        size = format_bytes(self._weights.shared.nbytes)
        verb = "Published" if self._writer else "Attached"
        self._logger.info("%s %s of weights, for %d model(s)", verb, size, self._count)

    def _write(self, writer: ModelWriter, source: ModelSource) -> nn.Module:
        with writer.loading():
            model = source.load(writer.note_built)
        reason = "" if writer.saw_it_built else "its loader does not show the model as built"
        record = writer.add(model, {"why_no_rebuild": reason, "engine": source.metadata(model)})
        obstacle = _first_reason(restore.obstacle(entry) for entry in record.entries)
        if reason := self._agree(reason):
            self._weights.lifeline.send(control.RunsLoader(reason))
            self._warn_of_loader("will", reason, record.peak_bytes)
        elif obstacle := self._agree(obstacle):
            # We cannot restore this object, but a rebuild works if the engine's code makes it too.
            self._warn_of_loader("may have to", obstacle, record.peak_bytes)
        return model

    def _require_room(self, needed: int) -> None:
        """On a CPU the new pages take the place of the loader's."""
        if self._weights.device.type != "cuda":
            return
        free, _ = torch.cuda.mem_get_info(self._weights.device)
        if needed > free:
            raise RecoverError(
                f"both checkpoints do not fit: {format_bytes(needed)} of the new one differ from "
                f"the weights that serve, and the GPU has {format_bytes(free)} free"
            )

    def _warn_of_loader(self, certainty: str, reason: str, peak_bytes: int) -> None:
        needed, available = self._host_memory(peak_bytes)
        self._logger.warning(
            "Each shadow %s load this model again, in %s of host memory, and then swap in the "
            "shared weights: %s",
            certainty,
            format_bytes(needed),
            reason,
        )
        if needed > available:
            self._logger.error(
                "Only %s of host memory are free, so a shadow that loads it again cannot start",
                format_bytes(available),
            )

    def _read(self, source: ModelSource) -> nn.Module:
        reader = ModelReader(self._weights.region, self._weights.device, self._count - 1)
        reason = reader.metadata["why_no_rebuild"]
        if self._run_loader:
            reason = reason or "shadows that were rebuilt have failed"
        if reason := self._agree(reason):
            return self._load_again(reader, source, reason)
        try:
            model = source.rebuild(reader, ExistingObjects())
        except Exception as error:  # the engine's code may do anything with a meta tensor
            self._logger.debug("The rebuild failed", exc_info=True)
            reason = f"{type(error).__name__}: {error}"
        reasons = self._weights.gather(reason)
        if not any(reasons):
            return model
        if not all(reasons):
            raise RebuildError(f"only some ranks could rebuild the model: {max(reasons)}")
        try:
            return self._load_again(reader, source, reason)
        except RecoverError:
            raise
        except Exception as error:
            # What the failed rebuild left behind may be the cause, so a new process may succeed.
            raise RebuildError(f"the loader failed after the rebuild had ({reason})") from error

    def _load_again(self, reader: ModelReader, source: ModelSource, reason: str) -> nn.Module:
        self._weights.lifeline.send(control.RunsLoader(reason))
        needed, available = self._host_memory(reader.peak_bytes)
        if needed > available:
            raise RecoverError(
                f"attaching to these weights takes {format_bytes(needed)} of host memory for a "
                f"while, and {format_bytes(available)} are free; they cannot be rebuilt: {reason}"
            )
        self._logger.info("Loading in host memory, to swap in the shared weights: %s", reason)
        limit = _staging_bytes(reader.peak_bytes)
        return reader.load_and_swap(lambda: source.load(lambda _: None), limit)

    def _host_memory(self, peak_bytes: int) -> tuple[int, int]:
        """What all ranks need to run the loader at once, and what is free."""
        needed = sum(self._weights.gather(_staging_bytes(peak_bytes)))
        available = min(self._weights.gather(host_memory.available_bytes()))
        return needed, available

    def _agree(self, reason: str) -> str:
        """Any rank's reason. Loaders make collective calls, so all ranks run them or none does."""
        return _first_reason(self._weights.gather(reason))


def _first_reason(reasons: Iterable[str | None]) -> str:
    """Empty if all of them are."""
    return next(filter(None, reasons), "")


def _staging_bytes(peak_bytes: int) -> int:
    return int(_STAGING_MARGIN * peak_bytes) + _STAGING_SLACK
