"""A model's weights, kept alive by GMS and shared between processes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from llm_recover.errors import UsageError
from llm_recover.gms.client import Lease
from llm_recover.gms.fingerprint import fingerprint
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import manifest
from llm_recover.pytorch.device.storage import device_name, resolve_device
from llm_recover.pytorch.graph.reach import MemberKind
from llm_recover.pytorch.reader import ModelReader
from llm_recover.pytorch.writer import ModelWriter

# Tensors outlive the object that mapped them, and so must its lease.
_open: set["SharedWeights"] = set()


class SharedWeights:
    """A lease on the weights that `identity` names: the first process writes, the others read.

    `identity` holds JSON-like facts. It must cover everything that decides the tensors' bytes,
    such as `files_identity` of the checkpoint and the dtype. `want` is "either", "read" or
    "write"; the lease is waited for up to `timeout` seconds.
    """

    def __init__(
        self,
        socket: str | PathLike[str],
        identity: Mapping[str, object],
        device: torch.device | str,
        *,
        want: str = "either",
        timeout: float = 600,
        label: str = "",
    ) -> None:
        self._device = resolve_device(device)
        self._backend = open_backend(device_name(self._device))
        facts = {"identity": identity, "manifest": manifest.VERSION}
        self.key = SetKey(self._backend.device, fingerprint(facts))
        lease = Lease(Path(socket), self.key, Want(want), timeout, label)
        self.is_writer = lease.writable
        self._region = WeightRegion(self._backend, lease)
        self._writer = ModelWriter(self._region, self._device)
        _open.add(self)

    @property
    def nbytes(self) -> int:
        """The memory that the set takes in GMS."""
        return self._region.size

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the writer passed to `publish`."""
        return self._committed().metadata

    def loading(self) -> AbstractContextManager[None]:
        """Load the model inside this. On a GPU, this thread then allocates straight in GMS."""
        return self._writing().loading()

    def publish(self, model: nn.Module, metadata: Mapping[str, object] | None = None) -> None:
        """Commit the model. From here on its parameters are read-only: writing to one faults."""
        self._writing().add(model, metadata or {})
        self._writer.commit()

    def tensors(self) -> dict[str, tuple[MemberKind, torch.Tensor]]:
        """The published tensors by name, with their kinds. Ties and views are as they were."""
        return self._committed().tensors()

    def attach(self, model: nn.Module, *, keep_built: bool = False) -> None:
        """Give the published tensors to a model that was built on the meta device.

        A private tensor that already has data stays where it is, and takes the published
        contents. With `keep_built` it keeps its own.
        """
        self._committed().attach(model, None, keep_built)

    def close(self) -> None:
        """Unmap the weights and end the lease. The shared tensors must not be used again."""
        self._region.close()
        _open.discard(self)

    def _committed(self) -> ModelReader:
        if not self._region.manifest:
            raise UsageError("nothing is published yet: this process is the writer")
        return ModelReader(self._region, self._device, 0)

    def _writing(self) -> ModelWriter:
        if self._region.manifest:
            raise UsageError("these weights are already published; use `attach`")
        return self._writer
