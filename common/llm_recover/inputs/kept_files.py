"""Keeps a folder's files open, so that they can be put back if something removes them."""

import os
import resource
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Of all descriptors, for the files of all folders. The rest are needed for connections.
_SHARE_OF_DESCRIPTORS = 1 / 8
_DRAFT_PREFIX = ".draft-"


class KeptFiles:
    _count = 0

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, BinaryIO] = {}
        self._links: dict[Path, Path] = {}  # their targets

    def keep_new(self) -> None:
        for parent, folders, files in os.walk(self._folder):
            names = [name for name in (*folders, *files) if not name.startswith(_DRAFT_PREFIX)]
            for path in map(Path(parent).joinpath, names):
                if path not in self._files and path not in self._links:
                    with suppress(FileNotFoundError):
                        self._keep(path)

    def put_back(self) -> None:
        """Another replica may be doing the same."""
        for path, target in self._links.items():
            if not path.is_symlink():
                path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    path.symlink_to(target)
        for path, kept in self._files.items():
            if not path.exists():
                draft = draft_of(path)
                kept.seek(0)
                with draft.open("xb") as writing:
                    shutil.copyfileobj(kept, writing)
                draft.replace(path)
                self._files[path] = path.open("rb")  # so that the old one's room is freed
                kept.close()

    def close(self) -> None:
        for kept in self._files.values():
            kept.close()
        KeptFiles._count -= len(self._files)
        self._files = {}

    def _keep(self, path: Path) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if path.is_symlink():
            self._links[path] = path.readlink()
        elif path.is_file() and KeptFiles._count < _SHARE_OF_DESCRIPTORS * limit:
            self._files[path] = path.open("rb")
            KeptFiles._count += 1


def draft_of(target: Path) -> Path:
    """Where to write a file that nobody may see half of."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f"{_DRAFT_PREFIX}{secrets.token_hex(4)}")
