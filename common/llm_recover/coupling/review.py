"""What was read when a release was taken on, so that a change in the engine asks for a reading.

Most functions change under an equal signature, so a replaced function's body is recorded too.
"""

import ast
import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from llm_recover.coupling.check import SourceCheck
from llm_recover.coupling.declaration import Coupling, package_directory
from llm_recover.coupling.flags import defined_flags
from llm_recover.coupling.outline import Function, FunctionNode


class Review(msgspec.Struct, frozen=True):
    version: str = ""
    signatures: dict[str, str] = {}  # of each function that the plugin uses
    bodies: dict[str, str] = {}  # a hash of each that it patches, overrides or repeats
    not_inherited: list[str] = []  # those of `bodies` that were defined right where they are named
    flags: list[str] = []  # each either works with recovery or is refused

    def left_to_a_base(self, check: SourceCheck) -> list[str]:
        """Methods that their class no longer defines. A base's stub would hide a renaming."""
        defined = check.replaced().intersection(self.not_inherited)
        return sorted(filter(check.is_inherited, defined))

    def unreviewed_flags(self, arguments: Sequence[str]) -> list[str]:
        """Those among a command's arguments. Engines take a flag's beginning for the flag."""
        unreviewed = []
        for word in arguments:
            flag = word.partition("=")[0].partition(".")[0].rstrip("+")
            spellings = _spellings(flag)
            if flag.startswith("--") and not any(f.startswith(spellings) for f in self.flags):
                unreviewed.append(flag)
        return list(dict.fromkeys(unreviewed))


def recorded(coupling: Coupling, release: str) -> Review:
    path = _path(coupling, release)
    return msgspec.json.decode(path.read_bytes(), type=Review) if path.exists() else Review()


def record(coupling: Coupling, release: str, review: Review) -> Path:
    path = _path(coupling, release)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(review), indent=1) + b"\n")
    return path


def as_found(check: SourceCheck) -> Review:
    """What a review of this source would record."""
    functions_in = functools.cache(_functions_by_line)
    replaced = check.replaced()
    signatures = {}
    bodies = {}
    for name in sorted(check.declared() | check.uses.names):
        if isinstance(function := check.source.find(name), Function):
            node = functions_in(function.file)[function.line]
            signatures[name] = _signature(node)
            if name in replaced:
                bodies[name] = _hash_of_body(node)
    flags = sorted(defined_flags(check.coupling, check.source))
    not_inherited = [name for name in bodies if not check.is_inherited(name)]
    return Review(check.version, signatures, bodies, not_inherited, flags)


def _spellings(flag: str) -> tuple[str, ...]:
    """A parser makes up the opposite of a switch, which its source therefore does not show."""
    positive = flag.replace("--no-", "--", 1)
    enabling = positive.replace("--disable-", "--enable-", 1)
    disabling = positive.replace("--enable-", "--disable-", 1)
    return (flag, enabling, disabling, positive)


def _path(coupling: Coupling, release: str) -> Path:
    return package_directory(coupling.plugin) / "reviewed" / f"{release}.json"


def _functions_by_line(file: Path) -> dict[int, FunctionNode]:
    nodes = ast.walk(ast.parse(file.read_bytes(), file))
    return {node.lineno: node for node in nodes if isinstance(node, FunctionNode)}


def _signature(function: FunctionNode) -> str:
    """Names and defaults. Annotations change often, and break no call."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    prefix = "async " if isinstance(function, ast.AsyncFunctionDef) else ""
    return f"{prefix}({ast.unparse(function.args)})"


def _hash_of_body(function: FunctionNode) -> str:
    """Comments, layout and the docstring do not count."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    text = " ".join(_words([*function.decorator_list, *body]))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _words(value: object) -> Iterable[str]:
    """As `ast.dump`, without the empty parts, in which versions of Python differ."""
    if isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif isinstance(value, ast.AST):
        parts = [(name, part) for name, part in ast.iter_fields(value) if part not in (None, [])]
        if not (isinstance(value, ast.Constant) and value.value == ""):
            yield f"{type(value).__name__}("
            for name, part in parts:
                yield name
                yield from _words(part)
            yield ")"
    else:
        yield ascii(value)
