"""The classes of an engine's routes, by what a failover must do about them.

A plugin gives every route one. This module imports no engine, so the supervisor can read it too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from llm_recover.contract.client_state import Call, Setting
from llm_recover.contract.control import SettingChanged
from llm_recover.contract.http import RouteSet

# Given a call that succeeded and the body of its answer: what has changed, if anything.
Remember = Callable[[Call, bytes], SettingChanged | None]


@dataclass(frozen=True)
class StatelessRoute:
    """It leaves nothing behind that a later request could depend on."""


@dataclass(frozen=True)
class ReplayedRoute:
    """The next engine gets the same call before it serves.

    Without `remember`, other code of the plugin's reports the change, as for adapters.
    """

    remember: Remember | None = None


@dataclass(frozen=True)
class RefusedRoute:
    reason: str
    unless: Callable[[Call], bool] | None = None


RouteClass = StatelessRoute | ReplayedRoute | RefusedRoute


def always_refused(routes: Mapping[str, RouteClass]) -> dict[str, str]:
    refused = {path: route for path, route in routes.items() if isinstance(route, RefusedRoute)}
    return {path: route.reason for path, route in refused.items() if route.unless is None}


def repeatable(routes: Mapping[str, RouteClass]) -> RouteSet:
    """What a call to one of these has done either ends with its engine, or can be done twice."""
    return RouteSet(path for path, route in routes.items() if not isinstance(route, RefusedRoute))


def latest(about: str, while_parked: bool = True) -> ReplayedRoute:
    """For a route whose last call says it all."""
    return ReplayedRoute(lambda call, _: SettingChanged(about, Setting(about, call, while_parked)))


def ends(about: str) -> ReplayedRoute:
    """For the route that undoes one of `latest`, which is not replayed while parked."""
    return ReplayedRoute(lambda *_: SettingChanged(about, None))


def remember_fields(about: str, call: Call, fields: Mapping[str, Any]) -> SettingChanged:
    """For a call that sets these fields alone. It replaces an earlier one that set the same."""
    names = sorted(name for name, value in fields.items() if value is not None)
    return SettingChanged(f"{call.path} {names}", Setting(about, call, while_parked=True))


def json_of(call: Call) -> Any:
    return msgspec.json.decode(call.body or b"{}")


def with_json(call: Call, body: object, path: str | None = None) -> Call:
    return Call("POST", path or call.path, call.query, msgspec.json.encode(body))
