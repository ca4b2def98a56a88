"""Whether an engine's source has every name that its plugin uses."""

import re
from pathlib import Path

from llm_recover.coupling.declaration import Coupling, package_directory
from llm_recover.coupling.outline import Class
from llm_recover.coupling.source import Module, Source, file_of
from llm_recover.coupling.uses import find_uses


class SourceCheck:
    """One plugin against one version of its engine, whose package is the directory `engine`."""

    def __init__(self, coupling: Coupling, engine: Path, version: str) -> None:
        self.coupling = coupling
        self.version = version
        self.release = coupling.nearest_release(version)
        self.source = Source(engine, package_directory(coupling.plugin))
        self.uses = find_uses(coupling, self.source, self.release)

    def replaced(self) -> set[str]:
        """The functions that the plugin patches, overrides or repeats."""
        patched = {patch.target for patch in self.coupling.patches}
        return patched | self.uses.overrides | set(self.coupling.mirrored)

    def declared(self) -> set[str]:
        coupling = self.coupling
        in_this_release = coupling.only_in.get(self.release, ())
        return {*self.replaced(), *coupling.assigned, *coupling.used, *in_this_release}

    def missing(self) -> list[str]:
        missing = {name for name in self.declared() if not self._has(name)}
        missing.update(filter(None, map(self._missing_part, self.uses.names)))
        return sorted(missing)

    def is_inherited(self, name: str) -> bool:
        """Whether it is a member that its class has only from a base."""
        owner_name, _, member = name.rpartition(".")
        owner = self.source.find(owner_name)
        if not isinstance(owner, Class) or member in owner.members:
            return False
        return self.source.member(owner, member) is not None

    def _has(self, name: str) -> bool:
        if self.source.find(name) is not None:
            return True
        return name in self.coupling.dynamic and self._is_read_by_its_class(name)

    def _is_read_by_its_class(self, name: str) -> bool:
        """The only sign in the source of an attribute that is set under a computed name."""
        path, _, attribute = name.rpartition(".")
        owner = self.source.find(path)
        if not isinstance(owner, Class):
            return False
        for ancestor in self.source.lineage(owner):
            module = self.source.find(ancestor.module)
            assert isinstance(module, Module)
            if re.search(rf"\bself\.{attribute}\b", file_of(module).read_text()):
                return True
        return False

    def _missing_part(self, name: str) -> str | None:
        """The name, if it is missing. It is followed only through modules and classes."""
        owner_name, _, last = name.rpartition(".")
        owner = self.source.find(owner_name)
        if isinstance(owner, Module) and self.source.plainly_defines(owner, last):
            return None
        path, *parts = name.split(".")
        found = self.source.find(path)
        for part in parts:
            if not isinstance(found, Module | Class) or part.startswith("__"):
                return None
            found = self.source.member(found, part)
            if found is None:
                is_dynamic = {path, f"{path}.{part}"}.intersection(self.coupling.dynamic)
                return None if is_dynamic else name
            path = f"{path}.{part}"
        return None
