"""Why recovery cannot work with some of an engine's flags."""

from collections.abc import Iterable

from llm_recover.errors import UsageError

# Reasons that hold for any engine.
PYTHON_SERVER = "the gateway talks only to an engine's Python HTTP/1 servers"
OWN_PROCESSES = "a supervisor must start every process; run one serve command on each host"
OWN_MEMORY = "recovery manages the engine's memory"
WRITES_WEIGHTS = "it writes to weights, which are shared read-only"
OFFLOADS = "offloaded weights cannot be shared with a shadow"
CONNECTS = "a primary and its shadow would claim the same peers, ports or KV pages"
NOT_BUILT = "it has not been made to fail over"
NO_CANARY = "the canary needs a text decoder, Whisper, or a model that embeds or scores text"

Row = tuple[object, str, str]  # whether it applies, the flag, and why recovery cannot work with it


class RefusalError(UsageError):
    def __init__(self, causes: list[str]) -> None:
        super().__init__("recovery cannot be combined with " + "; or with ".join(causes))
        self.causes = causes

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return type(self), (self.causes,)


def refuse(*rows: Row) -> None:
    if causes := [f"{name}: {reason}" for applies, name, reason in rows if applies]:
        raise RefusalError(causes)


def event_rows(publisher: str | None, endpoints: Iterable[str | None]) -> list[Row]:
    """For `--kv-events-config`."""
    is_elusive = any(each and (each.endswith(":0") or "inproc:" in each) for each in endpoints)
    return [
        (
            publisher not in ("zmq", "null"),
            f"the publisher {publisher} in --kv-events-config",
            "it would publish a shadow's warm-up; use zmq",
        ),
        (
            is_elusive,
            "port 0 or inproc in --kv-events-config",
            "the supervisor publishes the events; name a port",
        ),
    ]
