"""The libraries and modules that a captured engine had loaded. CRIU maps them again by their paths.

Those of the installation must be there, with the same bytes. A new container has none of those in
caches, such as compiled kernels, so the snapshot holds a copy of each that the engine had open.
"""

import asyncio
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from llm_recover.archive.blocks import RUN_BYTES
from llm_recover.archive.files import ArchiveReader, ArchiveWriter
from llm_recover.contract.archive_summary import Summary
from llm_recover.errors import UnusableSnapshotError
from llm_recover.snapshot import contents
from llm_recover.snapshot.manifest import CACHED, Images
from llm_recover.system import loaded_files

_CACHE_VARIABLE_WORDS = ("CACHE", "HF_HOME", "WORKSPACE_BASE", "EXTENSIONS_DIR")
_OF_AN_INSTALLATION = ("/site-packages/", "/dist-packages/", "/lib/python", "/bin/python")
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND


@dataclass(frozen=True)
class Survey:
    """See `Images`."""

    stamps: dict[str, str]
    cached: list[str]
    carried: dict[str, int]


def survey(
    pids: Sequence[int],
    imported: set[str],
    covered: tuple[str, ...],
    environment: Mapping[str, str],
) -> Survey:
    """It leaves out the paths that begin with one of `covered`."""

    def uncovered(files: Iterable[str]) -> set[str]:
        return {file for file in files if not file.startswith(covered)}

    mapped = loaded_files.mapped(pids)
    flags = dict.fromkeys(mapped, os.O_RDONLY) | _opened(pids)
    loaded = uncovered(imported | mapped)
    carried = {file: flags[file] for file in in_caches(uncovered(flags), environment)}
    return Survey(loaded_files.stamps(loaded), in_caches(loaded, environment), carried)


async def complete(images: Images, directory: Path, compress: bool) -> Images:
    """Add what takes time to read, and so waits until the engine is a shadow again."""
    digests = await contents.digests_of(images.files)
    archive = None
    if images.carried:
        archive = await asyncio.to_thread(_save, images.carried, directory, compress)
    await asyncio.to_thread(require_unchanged, images.files)
    return replace(images, digests=digests, cached_archive=archive)


def in_caches(files: Iterable[str], environment: Mapping[str, str]) -> list[str]:
    """Those in a hidden folder of `HOME`, or in one that a variable for a cache names."""
    home = Path(environment.get("HOME") or Path.home()).resolve()
    named = [
        f"{Path(value).resolve()}/"
        for name, value in environment.items()
        if value.startswith("/") and any(word in name for word in _CACHE_VARIABLE_WORDS)
    ]
    caches = (f"{home}/.".replace("//", "/"), *named)
    ours = tuple(f"{Path(prefix).resolve()}/" for prefix in (sys.prefix, sys.base_prefix))
    return sorted(
        file
        for file in files
        if file.startswith(caches)
        and not file.startswith(ours)
        and not any(part in file for part in _OF_AN_INSTALLATION)
    )


def _opened(pids: Sequence[int]) -> dict[str, int]:
    """The regular files that the processes have open, with the flags for opening each again."""
    found = {}
    for pid in pids:
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                if entry.is_file() and entry.stat().st_nlink:
                    info = Path(f"/proc/{pid}/fdinfo/{entry.name}").read_text()
                    flags = int(info.partition("flags:")[2].split()[0], 8)
                    found[str(entry.readlink())] = flags & _KEPT_FLAGS
    return found


def _save(carried: Mapping[str, int], directory: Path, compress: bool) -> Summary:
    """A file that is open for writing is a log or a lock, and is saved as empty."""

    def chunks(file: str) -> Iterator[bytes]:
        with Path(file).open("rb") as reading:
            while chunk := reading.read(RUN_BYTES):
                yield chunk

    with closing(ArchiveWriter(directory / CACHED, compress)) as writer:
        for file, flags in carried.items():
            writer.write(file, chunks(file) if flags == os.O_RDONLY else [])
        return writer.finish()


async def require_same(images: Images, notes: Path) -> dict[str, str]:
    """Returns the stamps that those of the installation have here."""
    now = await asyncio.to_thread(loaded_files.stamps, images.files)
    cached = set(images.cached)
    expected = {
        file: images.digests.get(file, "")
        for file, stamp in now.items()
        if stamp != images.files[file] and not (stamp == loaded_files.MISSING and file in cached)
    }
    if differing := await contents.differing(expected, notes):
        raise UnusableSnapshotError(f"{differing[0]} has changed since its capture")
    return of_installation(images, now)


def of_installation(images: Images, stamps: Mapping[str, str]) -> dict[str, str]:
    cached = set(images.cached)
    return {file: stamp for file, stamp in stamps.items() if file not in cached}


def require_unchanged(stamps: Mapping[str, str]) -> None:
    if change := loaded_files.first_change(stamps):
        raise UnusableSnapshotError(f"{change} since its capture")


def open_carried(images: Images, directory: Path, cleanup: ExitStack) -> dict[str, int]:
    """A descriptor for each carried file, by its path. It blocks.

    A copy lives in memory: half an entry in the cache itself could mislead the cache's owner.
    """
    if not images.carried:
        return {}
    assert images.cached_archive is not None
    descriptors = {}
    checksum = images.cached_archive.index_checksum
    with closing(ArchiveReader(directory / CACHED, checksum)) as reader:
        for file, flags in images.carried.items():
            stamp = loaded_files.stamp(file)
            is_as_captured = stamp == images.files.get(file)
            is_a_log = flags != os.O_RDONLY and stamp != loaded_files.MISSING
            if is_as_captured or is_a_log:
                descriptors[file] = os.open(file, flags)
            else:
                descriptors[file] = _in_memory(reader.read(file), flags)
            cleanup.callback(os.close, descriptors[file])
    return descriptors


def _in_memory(pieces: Iterable[bytes], flags: int) -> int:
    with os.fdopen(os.memfd_create("llm-recover-cached"), "wb") as copy:
        copy.writelines(pieces)
        return os.open(f"/proc/self/fd/{copy.fileno()}", flags)
