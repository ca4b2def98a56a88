"""Gives a rank each of its models in turn: the target, and then any draft model.

The writer loads and publishes them. A reader rebuilds each on the meta device and attaches to it,
which reads no file. Where that cannot give the writer's model, it runs the ordinary loader again in
host memory, and exchanges the weights for the committed ones.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from torch import nn

from llm_recover.engine import host_memory
from llm_recover.engine.weights import RankWeights
from llm_recover.errors import RecoverError
from llm_recover.pytorch.reach import Older
from llm_recover.pytorch.reader import Reader
from llm_recover.pytorch.writer import Writer
from llm_recover.units import format_bytes

# Post-processing holds a layer in two formats, and the allocator rounds up.
_STAGING_MARGIN = 1.15


class Source(Protocol):
    """An engine's ways of making one model."""

    def load(self, on_built: Callable[[nn.Module], None]) -> nn.Module:
        """The ordinary way. `on_built` is for the model before its weights are loaded."""

    def why_no_rebuild(self, model: nn.Module) -> str:
        """Of a loaded model. Empty if the engine's makers vouch for `rebuild`."""

    def metadata(self, model: nn.Module) -> Mapping[str, object]:
        """What `rebuild` will find in the reader's metadata."""

    def rebuild(self, reader: Reader, older: Older) -> nn.Module:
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
                registry.pop() if isinstance(registry, list) else registry.popitem()
        raise


class Models:
    def __init__(self, weights: RankWeights, run_loader: bool, logger: logging.Logger) -> None:
        self._weights, self._run_loader, self._logger = weights, run_loader, logger
        self._writer = Writer(weights.region, weights.device) if weights.shared.is_writer else None
        self._count = 0

    def next(self, source: Source) -> nn.Module:
        self._count += 1
        if self._writer:
            return self._write(self._writer, source)
        reader = Reader(self._weights.region, self._weights.device, self._count - 1)
        reason = reader.metadata["why_no_rebuild"]
        if self._run_loader:
            reason = reason or "shadows that were rebuilt have failed"
        if reason := self._agree(reason):
            return self._load_again(reader, source, reason)
        try:
            model = source.rebuild(reader, Older())
        except Exception as error:  # the engine's code may do anything with a meta tensor
            reason = f"{type(error).__name__}: {error}"
        if not (agreed := self._agree(reason)):
            return model
        if not reason:
            raise RecoverError(f"another rank could not rebuild the model: {agreed}")
        return self._load_again(reader, source, reason)

    def finish(self) -> None:
        """After the last model."""
        if not self._count:
            raise RecoverError("the engine did not ask for a loader, so nothing can be shared")
        if self._writer:
            self._weights.commit(self._writer.commit)
        size = format_bytes(self._weights.shared.nbytes)
        verb = "Published" if self._writer else "Attached"
        self._logger.info("%s %s of weights, for %d model(s)", verb, size, self._count)

    def _write(self, writer: Writer, source: Source) -> nn.Module:
        with writer.loading():
            model = source.load(writer.note_built)
        reason = source.why_no_rebuild(model) if writer.saw_it_built else "its loader is unusual"
        if reason:
            self._logger.info(
                "Each shadow will load this model in host memory, and then swap in the shared "
                "weights: %s",
                reason,
            )
        writer.add(model, {"why_no_rebuild": reason, "engine": source.metadata(model)})
        return model

    def _load_again(self, reader: Reader, source: Source, reason: str) -> nn.Module:
        needed = int(_STAGING_MARGIN * sum(self._weights.gather(reader.nbytes)))
        if needed > (available := min(self._weights.gather(host_memory.available_bytes()))):
            raise RecoverError(
                f"attaching to these weights takes {format_bytes(needed)} of host memory for a "
                f"while, and {format_bytes(available)} are free; they cannot be rebuilt: {reason}"
            )
        self._logger.info("Loading in host memory, to swap in the shared weights: %s", reason)
        return reader.load_and_swap(lambda: source.load(lambda _: None))

    def _agree(self, reason: str) -> str:
        """Loaders hold collective calls, so all ranks must take the same way."""
        return next(filter(None, self._weights.gather(reason)), "")
