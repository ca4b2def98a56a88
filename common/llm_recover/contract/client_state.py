"""What clients give a serving engine, in a form that can be given to another."""

from typing import Any

from msgspec import Struct

from llm_recover.contract.pins import name_in


class Adapter(Struct, frozen=True):
    path: str
    typed_path: str
    options: dict[str, Any]

    @property
    def is_pinned(self) -> bool:
        return name_in(self.path) != self.path


class Call(Struct, frozen=True):
    """A request to one of the engine's routes, without its headers."""

    method: str
    path: str
    query: bytes
    body: bytes


class Setting(Struct, frozen=True):
    """Something that a client has set through a route."""

    about: str  # for messages, so it holds nothing of the request
    call: Call | None  # sets it in another engine; None if nothing can
    while_parked: bool = False  # or else only once the engine is promoted
    undo: Call | None = None  # for a parked engine that has it, when it is withdrawn
    is_essential: bool = True  # an engine that lacks it must not serve
