"""Reads a folder while a server adds and removes files there."""

import os
from contextlib import suppress
from pathlib import Path


def paths_in(folder):
    """At any depth. `Path.rglob` would raise if a folder goes while it is being listed."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def contents_in(folder, name="*"):
    """Pairs of path and bytes, one file at a time, since a snapshot's images are large."""
    for path in paths_in(folder):
        if path.match(name) and path.is_file():
            with suppress(FileNotFoundError):  # removed since the listing
                yield path, path.read_bytes()


def files_with(text, folder):
    return [path for path, content in contents_in(folder) if text.encode() in content]
