"""Names for allocation sets. Two loads may share memory only if their names are equal."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

import msgspec
import xxhash


def fingerprint(facts: Mapping[str, object]) -> str:
    """A digest of JSON-like facts, whatever the order of their keys."""
    encoded = msgspec.json.encode(facts, order="deterministic", enc_hook=_as_text)
    return xxhash.xxh3_128_hexdigest(encoded)


def _as_text(value: object) -> str:
    if not isinstance(value, str | PurePath):
        raise TypeError(f"an identity holds JSON-like values, not {value!r}; convert it with str()")
    return "".join(str(value))  # a plain str, also from a subclass


def files_identity(files: Iterable[Path]) -> str:
    """A digest that changes whenever one of the files is replaced or written, without a read.

    Headers and sizes are the same for every fine-tune of a model, and copying tools restore
    the modification time. The change time and inode number cannot be set.
    """
    facts: dict[str, object] = {}
    for file in files:
        stat = file.stat()
        facts[ascii(str(file.absolute()))] = (
            stat.st_ino,
            stat.st_size,
            stat.st_mtime_ns,
            stat.st_ctime_ns,
        )
    return fingerprint(facts)


def changed_files(identities: Mapping[str, str]) -> list[str]:
    """The files that are gone or changed, given the `files_identity` that each had by itself."""
    changed = []
    for file, identity in identities.items():
        with suppress(OSError):
            if files_identity([Path(file)]) == identity:
                continue
        changed.append(file)
    return changed
