"""The records of pinned inputs. They cross processes, and snapshots store them."""

import re
from typing import Literal

from msgspec import Struct

FOLDER_PREFIX = "pinned-"
# Engines guess a model's family from its path, so a copy's path ends in the original's name.
_PINNED_PATH = re.compile(rf".*/{FOLDER_PREFIX}\d+/(?:hub/|disk(?=/))(.*)", re.DOTALL)

InputKind = Literal[
    "model",  # has weights, which are linked, and which the first engine downloads
    "files",  # a tokenizer, a template, a configuration
    "adapter",  # its weights are copied too
]


class Hub(Struct, frozen=True):
    revision: str | None = None
    download_dir: str | None = None  # where the engine puts weights, if not in the hub's cache


class Input(Struct, frozen=True):
    """A file, folder or repository, as the user named it."""

    name: str
    kind: InputKind
    hub: Hub | None = None  # None if the name cannot be a repository's


class Location(Struct, frozen=True):
    """What an engine uses in place of an input's name and revision."""

    path: str
    revision: str | None = None


class PinnedLink(Struct, frozen=True):
    target: str
    identity: str


class Pin(Struct, frozen=True):
    """Its files are named relative to `origin` and `path`; a single file is "."."""

    input: Input
    origin: str | None = None  # None if there is nothing to pin, as for a URL or a built-in name
    path: str | None = None  # None if engines use the input's own name
    commit: str | None = None
    digests: dict[str, str] = {}  # of the copies' contents
    links: dict[str, PinnedLink] = {}


def name_in(path: str) -> str:
    """The repository or absolute path that a pinned path stands for. Any other is unchanged."""
    match = _PINNED_PATH.fullmatch(path)
    return match[1] if match else path
