"""The description of a stored snapshot; docs/snapshots.md has the format."""

import msgspec
import xxhash
from msgspec import Struct

from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.canary import Canary
from llm_recover.contract.pins import Pin
from llm_recover.contract.plans import RankPlan
from llm_recover.errors import UnusableSnapshotError
from llm_recover.snapshot.process.cuda import Gpus

FORMAT = 2
_READABLE = (1, 2)


class Images(Struct):
    """The captured process tree."""

    archive: Summary
    stdin: str  # the pipes that a restore replaces, as /proc names them
    stdout: str
    cuda_pids: list[int]  # as the engine sees them
    files: dict[str, str]  # a stamp for each library and module that it had loaded


class Weights(Struct):
    """One rank's processed weights."""

    archive: Summary
    layout: str
    checksum: str  # as the device computes it


class Manifest(Struct):
    created: float  # Unix time
    facts: dict[str, str]  # must be the same at a restore
    gpus: Gpus
    plans: list[RankPlan]
    canary: Canary
    images: Images
    weights: list[Weights]
    inputs: list[Pin] | None = None  # None in format 1, which does not say what it was made from
    loaded: dict[str, str] = {}

    @property
    def archives(self) -> dict[str, Summary]:
        weights = {f"weights-{rank}": entry.archive for rank, entry in enumerate(self.weights)}
        return {"images": self.images.archive, **weights}


class _Envelope(Struct):
    format: int
    checksum: str
    snapshot: msgspec.Raw


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(
        _Envelope(FORMAT, xxhash.xxh3_128_hexdigest(body), msgspec.Raw(body))
    )


def decode(encoded: bytes) -> Manifest:
    try:
        envelope = msgspec.json.decode(encoded, type=_Envelope)
        if envelope.format not in _READABLE:
            raise UnusableSnapshotError(
                f"it has format {envelope.format}, and this version reads formats up to {FORMAT}"
            )
        if xxhash.xxh3_128_hexdigest(bytes(envelope.snapshot)) != envelope.checksum:
            raise UnusableSnapshotError("its manifest fails its checksum")
        manifest = msgspec.json.decode(envelope.snapshot, type=Manifest)
        if (envelope.format == 1) != (manifest.inputs is None):  # no checksum covers the number
            raise UnusableSnapshotError("its manifest is damaged: it is not of its format")
        return manifest
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnusableSnapshotError(f"its manifest is damaged: {error}") from error
