"""The flags that an engine's source defines."""

import ast
from collections.abc import Iterator

from llm_recover.coupling.declaration import Coupling
from llm_recover.coupling.outline import Class, Variable, dotted
from llm_recover.coupling.source import Module, Source

# Keywords with which a field's declaration gives its flag further names.
_NAMING_KEYWORDS = ("aliases", "cli_name")


def defined_flags(coupling: Coupling, source: Source) -> set[str]:
    flags: set[str] = set()
    for name in (*coupling.flag_sources, *coupling.flag_fields):
        if isinstance(module := source.find(name), Module):
            for file in module.files():
                flags.update(_written_out(ast.parse(file.read_bytes(), file)))
    for name in coupling.flag_fields:
        for owner in _classes(name, source):
            flags.update(_of_fields(owner))
    return flags


def _written_out(tree: ast.Module) -> Iterator[str]:
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call):
            continue
        places = [keyword.value for keyword in call.keywords if keyword.arg in _NAMING_KEYWORDS]
        if (dotted(call.func) or "").endswith(".add_argument"):
            places += call.args
        for place in places:
            for node in ast.walk(place):
                match node:
                    case ast.Constant(str(flag)) if flag.startswith("--") and flag != "--":
                        yield flag.replace("_", "-")


def _classes(name: str, source: Source) -> Iterator[Class]:
    found = source.find(name)
    if isinstance(found, Class):
        yield from source.lineage(found)
    elif isinstance(found, Module):
        for module in source.modules_in(found):
            members = source.outline(module).members.values()
            yield from (member for member in members if isinstance(member, Class))


def _of_fields(owner: Class) -> Iterator[str]:
    for name, member in owner.members.items():
        if isinstance(member, Variable) and member.is_field and not name.startswith("_"):
            yield "--" + name.replace("_", "-")
