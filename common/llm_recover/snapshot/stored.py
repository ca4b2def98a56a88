"""The manifest as it is stored, in formats 1 to 3. These structs are the format.

They repeat internal ones on purpose, and import none, so that a change to a message cannot change
what is on disk. `manifest` converts between the two by the fields' names, and a test fails when
those differ. A field's order is its place in the file. A default is for files that lack the field.
"""

from typing import Any, Literal

from msgspec import Raw, Struct

FORMAT = 3
READABLE_FORMATS = (1, 2, 3)


class StoredArchive(Struct):
    index_checksum: str
    size: int
    stored_size: int


class StoredGpus(Struct):
    driver: str
    visible: list[str]
    models: list[str]
    installed: list[str]


class StoredSetKey(Struct):
    device: str
    fingerprint: str


class StoredWeightsPlan(Struct):
    source: str
    gms_socket: str
    key: StoredSetKey
    read_from_disk: bool
    label: str = ""
    files: dict[str, str] = {}


class StoredKvPlan(Struct):
    available_bytes: int
    blocks: int
    shadow_allocator_limit: int = 0
    serving_allocator_limit: int = 0
    bytes_with_state: int = 0
    measurements: dict[str, Any] = {}  # any JSON: only the plugin that wrote it reads it
    shadow_bytes: int = 0
    kv_bytes: int = 0
    kv_bytes_alone: int = 0


class StoredRankPlan(Struct):
    weights: StoredWeightsPlan
    kv: StoredKvPlan


class StoredCanary(Struct):
    dtype: str
    logprobs: list[float]
    spread: float = 0


class StoredImages(Struct):
    archive: StoredArchive
    stdin: str
    stdout: str
    cuda_pids: list[int]
    files: dict[str, str]
    digests: dict[str, str] = {}
    cached: list[str] = []
    carried: dict[str, int] = {}
    cached_archive: StoredArchive | None = None
    folders: list[str] = []


class StoredFolder(Struct):
    name: str
    path: str


class StoredWeights(Struct):
    archive: StoredArchive
    layout: str
    checksum: str


class StoredHub(Struct):
    revision: str | None = None
    download_dir: str | None = None


class StoredInput(Struct):
    name: str
    kind: Literal["model", "files", "adapter"]
    hub: StoredHub | None = None


class StoredLink(Struct):
    target: str
    identity: str


class StoredPin(Struct):
    input: StoredInput
    origin: str | None = None
    path: str | None = None
    commit: str | None = None
    digests: dict[str, str] = {}
    links: dict[str, StoredLink] = {}


class StoredManifest(Struct):
    """Format 2 ends after `loaded`, and its images after `files`.

    Format 1 has no `inputs` and `loaded` either. It has `model_files`, which nothing reads.
    """

    created: float
    facts: dict[str, str]
    gpus: StoredGpus
    plans: list[StoredRankPlan]
    canary: StoredCanary
    images: StoredImages
    weights: list[StoredWeights]
    inputs: list[StoredPin] | None = None
    loaded: dict[str, str] = {}
    folders: list[StoredFolder] | None = None
    contents: dict[str, str] = {}


class ManifestFile(Struct):
    """All of manifest.json."""

    format: int
    checksum: str  # the XXH3-128 of `snapshot`
    snapshot: Raw  # a `StoredManifest`
