"""Looks dotted names up in packages' source, through re-exports and base classes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llm_recover.coupling.outline import Class, Function, Import, Outline, Variable, outline_of


@dataclass(frozen=True)
class Module:
    name: str
    path: Path  # a file, or a package's directory

    def files(self) -> list[Path]:
        return sorted(self.path.rglob("*.py")) if self.path.is_dir() else [self.path]


Definition = Module | Class | Function | Variable


class Source:
    def __init__(self, *packages: Path) -> None:
        self._packages = {directory.name: directory for directory in packages}
        self._outlines: dict[str, Outline] = {}
        self._submodule = functools.cache(_submodule)
        self._following: set[str] = set()  # imports may go in a circle

    def find(self, name: str) -> Definition | None:
        package, *parts = name.split(".")
        if package not in self._packages:
            return None
        found: Definition | None = Module(package, self._packages[package])
        for part in parts:
            found = found and self.member(found, part)
        return found

    def member(self, owner: Definition, name: str) -> Definition | None:
        if isinstance(owner, Module):
            return self._submodule(owner, name) or self._global(owner, name)
        if isinstance(owner, Class):
            for ancestor in self.lineage(owner):
                if member := ancestor.members.get(name):
                    return self._follow(member.target) if isinstance(member, Import) else member
        return None

    def plainly_defines(self, module: Module, name: str) -> bool:
        """Whether a line begins a function or class of that name. It spares parsing the file."""
        file = file_of(module)
        if module.name in self._outlines or not file.is_file():
            return False
        text = file.read_text()
        return f"\ndef {name}(" in text or f"\nclass {name}(" in text or f"\nclass {name}:" in text

    def lineage(self, start: Class) -> Iterator[Class]:
        """The class, and then those of its ancestors that are in these packages."""
        yield start
        for name in start.bases:
            base = self.find(f"{start.module}.{name}")
            if isinstance(base, Class) and base is not start:
                yield from self.lineage(base)

    def modules_in(self, owner: Module) -> Iterator[Module]:
        """The module, and all below it if it is a package."""
        yield owner
        if owner.path.is_dir():
            names = {child.stem for child in owner.path.iterdir()} - {"__init__", "__pycache__"}
            for name in sorted(names):
                if child := self._submodule(owner, name):
                    yield from self.modules_in(child)

    def outline(self, module: Module) -> Outline:
        if module.name not in self._outlines:
            file = file_of(module)
            outline = outline_of(file, module.name) if file.is_file() else Outline()
            self._outlines[module.name] = outline
        return self._outlines[module.name]

    def _global(self, module: Module, name: str) -> Definition | None:
        outline = self.outline(module)
        if member := outline.members.get(name):
            return self._follow(member.target) if isinstance(member, Import) else member
        for origin in outline.star_imports:
            if self._has_package_of(origin) and (found := self._follow(f"{origin}.{name}")):
                return found
        return None

    def _follow(self, target: str) -> Definition | None:
        if not self._has_package_of(target):
            return Variable()  # another library's, of which we know only that it is there
        if target in self._following:
            return None
        self._following.add(target)
        try:
            return self.find(target)
        finally:
            self._following.remove(target)

    def _has_package_of(self, name: str) -> bool:
        return name.partition(".")[0] in self._packages


def file_of(module: Module) -> Path:
    return module.path / "__init__.py" if module.path.is_dir() else module.path


def _submodule(owner: Module, name: str) -> Module | None:
    for path in (owner.path / f"{name}.py", owner.path / name):
        if path.exists():
            return Module(f"{owner.name}.{name}", path)
    return None
