"""What a plugin declares. Every name is dotted, and begins with the engine's package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class Patch:
    target: str
    replacement: str  # our function, dotted from inside the plugin's package
    reason: str  # why no extension point of the engine serves


@dataclass(frozen=True, eq=False)
class Coupling:
    engine: str  # the engine's package, which is also its distribution
    plugin: str  # the plugin's package
    releases: Sequence[str]  # each supported major.minor, oldest first
    patches: Sequence[Patch] = ()
    # Attributes that we set on the engine's objects. Setting a renamed one would raise nothing.
    assigned: Sequence[str] = ()
    # What we read or call where the plugin's source does not tell the object's class.
    used: Sequence[str] = ()
    # Functions whose steps the plugin repeats. As with a patch, a changed body asks for a reading.
    mirrored: Sequence[str] = ()
    # Further names, by the one release that has them.
    only_in: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Names that no source of the engine shows: they are made at run time, or inherited from another
    # library. A class here excuses the attributes that it lacks. An attribute that is in `used` too
    # must at least be read by its own class.
    dynamic: Sequence[str] = ()
    # Modules and packages whose `add_argument` calls define the server's flags.
    flag_sources: Sequence[str] = ()
    # Classes whose fields become flags. A module or a package stands for all of its classes.
    flag_fields: Sequence[str] = ()

    def nearest_release(self, version: str) -> str:
        """The release of `version` if it is supported, or else the newest that is."""
        release = release_of(version)
        return release if release in self.releases else self.releases[-1]


def release_of(version: str) -> str:
    """Major and minor: "0.36" for "0.36.1rc2+cu130"."""
    return ".".join(version.split(".")[:2])


def package_directory(package: str) -> Path:
    """Where an import of this top-level package would find it."""
    spec = find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"no package named {package}", name=package)
    return Path(spec.submodule_search_locations[0])
