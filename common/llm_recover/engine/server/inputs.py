"""How an engine's server comes by its pinned inputs, and shows them under the users' names."""

import os

import msgspec

from llm_recover.contract import control
from llm_recover.contract.pins import FOLDER_PREFIX, Hub, Input, InputKind, Location
from llm_recover.engine.server.questions import ask_supervisor

_typed_names: dict[str, str] = {}  # by pinned path


def pin(name: str, kind: InputKind, hub: Hub | None = None) -> Location:
    """For what the command names. Every engine of a replica gets the same files."""
    return _ask(control.PinInput(Input(name, kind, hub), os.environ[control.ENGINE_VARIABLE]))


def pin_adapter(name: str, hub: Hub | None) -> str:
    """For an adapter that a client loads: its files as they are now. It blocks."""
    return _ask(control.PinAdapter(Input(name, "adapter", hub))).path


def typed_name(path: str) -> str:
    return _typed_names.get(path, path)


def all_typed_names() -> dict[str, str]:
    return dict(_typed_names)


def remember(path: str, name: str) -> None:
    if path != name:
        _typed_names[path] = name


def forget(path: str) -> None:
    _typed_names.pop(path, None)


def with_typed_names(json: bytes) -> bytes:
    """Routers read a model's path from the engine, and load its tokenizer by that."""
    if FOLDER_PREFIX.encode() in json:
        for path, name in list(_typed_names.items()):
            json = json.replace(_inside_quotes(path), _inside_quotes(name))
    return json


def _inside_quotes(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


def _ask(request: control.PinInput | control.PinAdapter) -> Location:
    location = ask_supervisor(request, control.Pinned).location
    remember(location.path, request.input.name)
    return location
