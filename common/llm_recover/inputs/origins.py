"""Which files an input consists of, and whether they are still those that were pinned."""

import fnmatch
import functools
import hashlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import xxhash

from llm_recover.contract.pins import Pin, PinnedLink
from llm_recover.gms.fingerprint import files_identity
from llm_recover.inputs import hub
from llm_recover.system.units import MIB

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".ckpt", ".distcp", ".tensors", ".onnx")
_LARGEST_COPY = 64 * MIB
# A subfolder with more than this is no part of a model, and is linked as a whole.
_SUBFOLDER_FILES = 1000
_SUBFOLDER_BYTES = 256 * MIB
_NEVER_READ = (".*", "__pycache__", "checkpoint-*", "*.log", "nohup.out")
_TRAINING_STATE = ("optimizer*", "scheduler*", "rng_state*", "training_args*")


@dataclass
class Survey:
    """An input's files, by their names relative to its origin."""

    to_copy: list[str] = field(default_factory=list)
    links: dict[str, PinnedLink] = field(default_factory=dict)


def survey(origin: Path, own_folders: Collection[Path] = ()) -> Survey:
    """Of a file or a folder. It leaves out `own_folders`, the real paths of the replica's own."""
    if not origin.is_dir():
        return _classify([origin], origin)
    entries = _entries(origin, own_folders)
    found = _classify([entry for entry in entries if entry.is_file()], origin)
    for folder in filter(Path.is_dir, entries):
        paths = list(islice(_walk(folder, own_folders), _SUBFOLDER_FILES + 1))
        inner = _classify([path for path in paths if path.is_file()], origin)
        size = sum((origin / name).stat().st_size for name in inner.to_copy)
        if len(paths) > _SUBFOLDER_FILES or size > _SUBFOLDER_BYTES:
            found.links[folder.name] = link_to(folder)
        else:
            found.to_copy += inner.to_copy
            found.links |= inner.links
    return found


def survey_adapter(origin: Path) -> Survey:
    """A client names the folder, so nothing is taken from one that holds no adapter."""
    if not (origin / "adapter_config.json").is_file():
        return Survey()
    files = [entry.name for entry in _entries(origin, ()) if entry.is_file()]
    return Survey([name for name in files if not _matches(name, _TRAINING_STATE)])


def link_to(path: Path) -> PinnedLink:
    real = path.resolve()
    return PinnedLink(str(real), "" if real.is_dir() else files_identity([real]))


def changes(pin: Pin, own_folders: Collection[Path] = ()) -> list[str]:
    """A sentence for each original that is not as it was pinned. It reads no model's weights."""
    if pin.origin is None:
        return []
    origin = Path(pin.origin)
    try:
        if pin.commit:
            return _changes_in_cache(pin, origin)
        if not origin.exists():
            return [f"{origin} is gone"]
        now = survey_adapter(origin) if pin.input.kind == "adapter" else survey(origin, own_folders)
        digests = {name: digest_of(origin / name) for name in now.to_copy}
    except OSError as error:
        return [f"{origin} cannot be read: {error.strerror}"]
    before = {**pin.digests, **pin.links}
    after = {**digests, **now.links}
    sentences = []
    for name in sorted({*before, *after}):
        if name not in after:
            sentences.append(f"{origin / name} is gone")
        elif name not in before:
            sentences.append(f"{origin / name} is new")
        elif before[name] != after[name]:
            sentences.append(f"{origin / name} has changed")
    return sentences


def lost_weights(pin: Pin) -> list[str]:
    """The linked files that are not those that were pinned."""
    return [link.target for link in pin.links.values() if not _is_intact(link)]


def digest_of(file: Path) -> str:
    return _digest(file, files_identity([file]))


@functools.lru_cache(maxsize=8192)
def _digest(file: Path, identity: str) -> str:
    """With the identity in the cache's key, an unchanged file is read once."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _changes_in_cache(pin: Pin, origin: Path) -> list[str]:
    """A commit's contents are fixed, and its folder grows as more of them are downloaded."""
    if (commit := hub.cached_commit(pin)) != pin.commit:
        return [f"{pin.input.name} has moved from the commit {pin.commit} to {commit}"]
    gone = []
    edited = []
    for name, digest in pin.digests.items():
        file = origin / name
        if not file.exists():
            gone.append(file)
        elif digest_of(file) != digest:
            edited.append(file)
    changed = [*edited, *lost_weights(pin)]
    return [f"{path} is gone" for path in gone] + [f"{path} has changed" for path in changed]


def _is_intact(link: PinnedLink) -> bool:
    try:
        return link_to(Path(link.target)) == link
    except OSError:
        return False


def _classify(files: list[Path], origin: Path) -> Survey:
    """Weights, large files and unreadable ones are linked. The rest are copied."""
    found = Survey()
    for file in files:
        name = str(file.relative_to(origin))
        is_large = file.suffix != ".json" and file.stat().st_size > _LARGEST_COPY
        if file.suffix in _WEIGHTS or is_large or not os.access(file, os.R_OK):
            found.links[name] = link_to(file)
        else:
            found.to_copy.append(name)
    return found


def _walk(folder: Path, own_folders: Collection[Path]) -> Iterator[Path]:
    for entry in _entries(folder, own_folders):
        yield entry
        if entry.is_dir():
            yield from _walk(entry, own_folders)


def _entries(folder: Path, own_folders: Collection[Path]) -> list[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):  # such as lost+found
        return []
    return [
        entry
        for entry in sorted(folder.iterdir())
        if entry.name.isprintable()
        and not _matches(entry.name, _NEVER_READ)
        and not (entry.is_dir() and entry.resolve() in own_folders)
    ]


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
