"""The description of a snapshot, as the supervisor uses it. `stored` has its form on disk."""

import msgspec
import xxhash
from msgspec import Struct

from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.canary import Canary
from llm_recover.contract.pins import Pin
from llm_recover.contract.plans import RankPlan
from llm_recover.errors import UnusableSnapshotError
from llm_recover.snapshot.process.cuda import Gpus
from llm_recover.snapshot.stored import FORMAT, READABLE_FORMATS, ManifestFile, StoredManifest

CACHED = "cached"  # the archive of `Images.carried`


class Images(Struct):
    """The captured process tree."""

    archive: Summary
    stdin: str  # the pipes that a restore replaces, as /proc names them
    stdout: str
    cuda_pids: list[int]  # as the engine sees them
    files: dict[str, str]  # a stamp for each library and module that it had loaded
    digests: dict[str, str] = {}  # of the same files' contents
    cached: list[str] = []  # those of them that lay in caches
    carried: dict[str, int] = {}  # the files in caches that it had open or mapped, with their flags
    cached_archive: Summary | None = None  # of those, if there are any
    folders: list[str] = []  # its mount points and working directories


class Folder(Struct, frozen=True):
    """One that the engine's command names."""

    name: str  # as it was typed
    path: str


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
    loaded: dict[str, str] = {}  # digests of what the engine loaded; see `contract.loaded`
    folders: list[Folder] | None = None  # those that may move; None before format 3
    contents: dict[str, str] = {}  # a digest of each weight file

    @property
    def is_of_an_earlier_release(self) -> bool:
        return self.folders is None

    def is_like(self, other: "Manifest") -> bool:
        """Whether a clone of either can be a shadow beside an engine of the other."""

        def essence(manifest: Manifest) -> object:
            weights = [(entry.layout, entry.checksum) for entry in manifest.weights]
            small_files = [pin.digests for pin in manifest.inputs or []]
            return [plan.kv for plan in manifest.plans], weights, small_files, manifest.loaded

        return essence(self) == essence(other) and not self.canary.mismatch(other.canary)

    @property
    def weight_archives(self) -> dict[str, Summary]:
        return {f"weights-{rank}": entry.archive for rank, entry in enumerate(self.weights)}

    @property
    def archives(self) -> dict[str, Summary]:
        cached = {CACHED: self.images.cached_archive} if self.images.cached_archive else {}
        return {"images": self.images.archive, **cached, **self.weight_archives}


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(msgspec.convert(manifest, StoredManifest, from_attributes=True))
    checksum = xxhash.xxh3_128_hexdigest(body)
    return msgspec.json.encode(ManifestFile(FORMAT, checksum, msgspec.Raw(body)))


def decode(encoded: bytes) -> Manifest:
    try:
        return msgspec.convert(_decode_stored(encoded), Manifest, from_attributes=True)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnusableSnapshotError(f"its manifest is damaged: {error}") from error


def _decode_stored(encoded: bytes) -> StoredManifest:
    file = msgspec.json.decode(encoded, type=ManifestFile)
    if file.format not in READABLE_FORMATS:
        raise UnusableSnapshotError(
            f"it has format {file.format}, and this version reads formats up to {FORMAT}"
        )
    if xxhash.xxh3_128_hexdigest(bytes(file.snapshot)) != file.checksum:
        raise UnusableSnapshotError("its manifest fails its checksum")
    stored = msgspec.json.decode(file.snapshot, type=StoredManifest)
    # No checksum covers the format's number, so compare it with the contents.
    format_of_contents = 1 if stored.inputs is None else 2 if stored.folders is None else 3
    if file.format != format_of_contents:
        raise UnusableSnapshotError("its manifest is damaged: it is not of its format")
    return stored
