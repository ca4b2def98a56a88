"""Finds what a plugin uses of its engine in the plugin's own source."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from llm_recover.coupling.declaration import Coupling
from llm_recover.coupling.outline import (
    Class,
    FunctionNode,
    Import,
    dotted,
    imported_names,
    statements,
)
from llm_recover.coupling.source import Module, Source, file_of


@dataclass
class Uses:
    names: set[str] = field(default_factory=set)  # may go on past a variable, as `a.b.strip` does
    overrides: set[str] = field(default_factory=set)
    unmarked_overrides: set[str] = field(default_factory=set)


def find_uses(coupling: Coupling, source: Source, release: str) -> Uses:
    """`source` holds the plugin's package and the engine's."""
    uses = Uses()
    plugin = source.find(coupling.plugin)
    assert isinstance(plugin, Module)
    for module in source.modules_in(plugin):
        file = file_of(module)
        if file.is_file() and coupling.engine in (text := file.read_text()):
            _Reader(coupling, source, release, module, uses).visit(ast.parse(text, file))
    return uses


@dataclass
class _Reader(ast.NodeVisitor):
    coupling: Coupling
    source: Source
    release: str
    module: Module
    uses: Uses
    # What each name in scope stands for: a module or a class of the engine, or an instance of one.
    scope: dict[str, str] = field(default_factory=dict)
    subclass: Class | None = None  # the class being read, if it has a base in the engine

    def visit_If(self, node: ast.If) -> None:
        match node.test:
            case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(str(release))]) if (
                release in self.coupling.releases
            ):
                for statement in node.body if release == self.release else node.orelse:
                    self.visit(statement)
            case _:
                self.generic_visit(node)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for name, target in imported_names(node, file_of(self.module), self.module.name).items():
            if self._is_engines(target):
                self.scope[name] = target
                self.uses.names.add(target)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        self.visit_Import(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer_subclass = self.subclass
        outer_scope = self.scope
        self.scope = outer_scope | self._typed_attributes(node)
        bases = [name for base in node.bases if (name := dotted(base))]
        defined = self.source.member(self.module, node.name)
        if not isinstance(defined, Class):  # it is inside a function
            defined = Class(self.module.name, bases, {})
        self.subclass = defined if any(self._engine_bases(defined)) else None
        if self.subclass:
            for method in node.body:
                if isinstance(method, FunctionNode):
                    self._note_method(self.subclass, method)
        self.generic_visit(node)
        self.subclass = outer_subclass
        self.scope = outer_scope

    def visit_FunctionDef(self, node: FunctionNode) -> None:
        outer = self.scope
        self.scope = dict(outer)
        for parameter in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            if annotated := self._annotated_class(parameter.annotation):
                self.scope[parameter.arg] = annotated
            else:
                self.scope.pop(parameter.arg, None)
        self.generic_visit(node)
        self.scope = outer

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> None:
        self.visit_FunctionDef(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.generic_visit(node)
        target = dotted(node.target)
        if target and (annotated := self._annotated_class(node.annotation)):
            self.scope[target] = annotated

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if owner := self._engine_name(node.value):
            self.uses.names.add(f"{owner}.{node.attr}")
            return
        match node.value:
            case ast.Call(func=ast.Name("super")) | ast.Name("self") if self.subclass:
                if not self._is_ours(self.subclass, node.attr):
                    self.uses.names.add(self._inherited(self.subclass, node.attr))
        self.generic_visit(node)

    def _typed_attributes(self, node: ast.ClassDef) -> dict[str, str]:
        """Each `self.name` that a field, an assignment or a property gives an engine's class."""
        annotations: dict[str, ast.expr | None] = {}
        for member in node.body:
            if isinstance(member, ast.AnnAssign):
                annotations[f"self.{dotted(member.target)}"] = member.annotation
            elif isinstance(member, FunctionNode):
                if "property" in map(dotted, member.decorator_list):
                    annotations[f"self.{member.name}"] = member.returns
                for statement in statements(member.body):
                    if isinstance(statement, ast.AnnAssign):
                        annotations[dotted(statement.target) or ""] = statement.annotation
        return {
            name: annotated
            for name, annotation in annotations.items()
            if name.startswith("self.") and (annotated := self._annotated_class(annotation))
        }

    def _note_method(self, owner: Class, method: FunctionNode) -> None:
        inherited = self._inherited(owner, method.name)
        if "override" in map(dotted, method.decorator_list):
            self.uses.overrides.add(inherited)
        elif not method.name.startswith("__") and self.source.find(inherited):
            self.uses.unmarked_overrides.add(inherited)

    def _engine_bases(self, owner: Class) -> Iterator[str]:
        """The engine's classes that a class of the plugin names, itself or through its bases."""
        module = self.source.find(owner.module)
        assert isinstance(module, Module)
        for name in owner.bases:
            first, dot, rest = name.partition(".")
            imported = self.source.outline(module).members.get(first)
            if isinstance(imported, Import) and self._is_engines(imported.target):
                yield imported.target + dot + rest
            elif isinstance(base := self.source.find(f"{owner.module}.{name}"), Class):
                yield from self._engine_bases(base)

    def _inherited(self, owner: Class, member: str) -> str:
        """The member's name on the base that has it, or on the first if none does."""
        names = [f"{base}.{member}" for base in self._engine_bases(owner)]
        return next(filter(self.source.find, names), names[0])

    def _is_ours(self, owner: Class, member: str) -> bool:
        lineage = self.source.lineage(owner)
        return any(member in c.members for c in lineage if not self._is_engines(c.module))

    def _annotated_class(self, annotation: ast.expr | None) -> str | None:
        match annotation:
            case ast.Constant(str(text)):
                return self._annotated_class(ast.parse(text, mode="eval").body)
            case ast.BinOp(left=left, right=ast.Constant(None)):
                return self._annotated_class(left)
        return self._engine_name(annotation) if annotation else None

    def _engine_name(self, node: ast.expr) -> str | None:
        if known := self.scope.get(dotted(node) or ""):
            return known
        if isinstance(node, ast.Attribute) and (owner := self._engine_name(node.value)):
            return f"{owner}.{node.attr}"
        return None

    def _is_engines(self, name: str) -> bool:
        return name.partition(".")[0] == self.coupling.engine
