"""Knows a file by its bytes, for when it is not the very file that a snapshot recorded."""

import asyncio
import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from llm_recover.gms.fingerprint import files_identity, fingerprint
from llm_recover.system.units import MIB

# Stored digests depend on this: each is that of the digests of a file's parts.
_PART_BYTES = 64 * MIB
_READERS = 16  # a network file system answers many at once
_MOST_NOTED_BYTES = 8 * MIB

_digests: dict[str, str] = {}  # by the file's identity


async def digests_of(files: Iterable[str]) -> dict[str, str]:
    """It leaves out a file that cannot be read, or that changes meanwhile."""
    is_cancelled = threading.Event()
    try:
        return await asyncio.to_thread(_read_all, list(files), is_cancelled)
    finally:
        is_cancelled.set()


async def differing(expected: Mapping[str, str], notes: Path) -> list[str]:
    """The files that lack their digest. Those that have it are noted, and not read again."""
    unknown, unlike = await asyncio.to_thread(_look, expected, notes)
    if unlike:
        return unlike
    found = await digests_of(unknown)
    alike = [file for file in unknown if found.get(file) == expected[file]]
    await asyncio.to_thread(_note, [unknown[file] for file in alike], notes)
    return sorted(unknown.keys() - alike)


def _look(expected: Mapping[str, str], notes: Path) -> tuple[dict[str, str], list[str]]:
    """Those that must be read, each with the note that it would get; and those of another size."""
    noted: set[str] = set()
    with suppress(FileNotFoundError):
        noted = set(notes.read_text(errors="replace").split())
    unknown = {}
    unlike = []
    for file, digest in expected.items():
        try:
            note = fingerprint({"identity": files_identity([Path(file)]), "digest": digest})
            size = Path(file).stat().st_size
        except OSError:
            unlike.append(file)
            continue
        if not digest.startswith(f"{size} "):
            unlike.append(file)
        elif note not in noted:
            unknown[file] = note
    return unknown, unlike


def _note(new: list[str], notes: Path) -> None:
    if not new:
        return
    with suppress(OSError):  # without the notes the next start is only slower
        descriptor = os.open(notes, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with os.fdopen(descriptor, "w") as file:
            if file.tell() > _MOST_NOTED_BYTES:
                file.truncate(0)
            file.write("".join(f"{note}\n" for note in new))


def _read_all(files: list[str], is_cancelled: threading.Event) -> dict[str, str]:
    def digest_part(file: Path, start: int) -> bytes:
        hasher = xxhash.xxh3_128()
        with file.open("rb", buffering=0) as reading:
            for offset in range(start, start + _PART_BYTES, MIB):
                if is_cancelled.is_set():
                    raise InterruptedError
                if not (data := os.pread(reading.fileno(), MIB, offset)):
                    break
                hasher.update(data)
        return hasher.digest()

    found = {}
    with ThreadPoolExecutor(_READERS) as readers:
        begun = []
        for file in map(Path, files):
            with suppress(OSError):
                identity = files_identity([file])
                size = file.stat().st_size
                starts = () if identity in _digests else range(0, size, _PART_BYTES)
                parts = [readers.submit(digest_part, file, start) for start in starts]
                begun.append((file, identity, size, parts))
        for file, identity, size, parts in begun:
            with suppress(OSError):
                whole = xxhash.xxh3_128_hexdigest(b"".join(part.result() for part in parts))
                if files_identity([file]) == identity:
                    found[str(file)] = _digests.setdefault(identity, f"{size} {whole}")
    return found
