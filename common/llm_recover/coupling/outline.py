"""The names that one Python file defines. An outline is small, and its syntax tree is not kept."""

import ast
import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Variable:
    is_field: bool = False  # annotated in a class's body


@dataclass(frozen=True)
class Import:
    target: str


@dataclass(frozen=True)
class Function:
    file: Path
    line: int


@dataclass(frozen=True)
class Class:
    module: str
    bases: list[str]  # as written, so to be looked up in `module`
    members: dict[str, "Member"]  # with what its methods assign to `self`


@dataclass(frozen=True)
class Outline:
    members: dict[str, "Member"] = field(default_factory=dict)
    star_imports: list[str] = field(default_factory=list)


Member = Variable | Import | Function | Class


def outline_of(file: Path, module: str) -> Outline:
    body = _parse(file).body
    stars = [
        imported_module(node, file, module)
        for node in statements(body)
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
    ]
    return Outline(_members(body, file, module), stars)


def statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All statements of one scope, with those inside `if`, `try`, `with` and loops."""
    for node in body:
        yield node
        if not isinstance(node, FunctionNode | ast.ClassDef):
            for part in ("body", "orelse", "handlers", "finalbody", "cases"):
                if inner := getattr(node, part, None):
                    yield from statements(inner)


def dotted(node: ast.expr) -> str | None:
    """The text of `a.b.c`. None for any other kind of expression."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return None


def imported_module(node: ast.ImportFrom, file: Path, module: str) -> str:
    if not node.level:
        return node.module or ""
    parts = module.split(".")
    if file.stem == "__init__":
        parts.append(file.stem)
    return ".".join(filter(None, [*parts[: -node.level], node.module]))


def imported_names(node: ast.AST, file: Path, module: str) -> dict[str, str]:
    """What a statement imports: each name that it binds, and what that stands for."""
    names = {}
    if isinstance(node, ast.ImportFrom):
        origin = imported_module(node, file, module)
        for alias in node.names:
            names[alias.asname or alias.name] = f"{origin}.{alias.name}"
    elif isinstance(node, ast.Import):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            names[alias.asname or package] = alias.name if alias.asname else package
    return names


def _parse(file: Path) -> ast.Module:
    """A tree is many objects and no cycle. Collecting would add a third to a replica's check."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return ast.parse(file.read_bytes(), file)
    finally:
        if was_enabled:
            gc.enable()


def _members(body: list[ast.stmt], file: Path, module: str) -> dict[str, Member]:
    members: dict[str, Member] = {}
    for node in statements(body):
        if isinstance(node, FunctionNode):
            members[node.name] = Function(file, node.lineno)
        elif isinstance(node, ast.ClassDef):
            members[node.name] = _class(node, file, module)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name, target in imported_names(node, file, module).items():
                members.setdefault(name, Import(target))
        else:
            for name in _assigned(node):
                members.setdefault(name, Variable(is_field=isinstance(node, ast.AnnAssign)))
    return members


def _class(node: ast.ClassDef, file: Path, module: str) -> Class:
    members = _members(node.body, file, module)
    methods = [child for child in statements(node.body) if isinstance(child, FunctionNode)]
    for method in methods:
        for statement in statements(method.body):
            for name in _assigned(statement):
                if name.startswith("self."):
                    members.setdefault(name.removeprefix("self."), Variable())
    plain = [base.value if isinstance(base, ast.Subscript) else base for base in node.bases]
    return Class(module, list(filter(None, map(dotted, plain))), members)


def _assigned(node: ast.AST) -> Iterator[str]:
    targets: list[ast.expr] = []
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AnnAssign):
        targets = [node.target]
    for target in targets:
        unpacked = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        yield from filter(None, map(dotted, unpacked))
