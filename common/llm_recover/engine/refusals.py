"""Why recovery cannot work with some of an engine's flags."""

from llm_recover.errors import UsageError

# Reasons that hold for any engine.
ONE_SERVER = "the gateway talks to one Python HTTP/1 server for each engine"
ONE_HOST = "a replica must run on one host, in processes that the supervisor starts"
NO_DATA_PARALLELISM = "run one protected replica for each rank"
NO_PIPELINE = "use tensor parallelism"
OWN_MEMORY = "recovery manages the engine's memory"
WRITES_WEIGHTS = "it writes to weights, which are shared read-only"
OFFLOADS = "offloaded weights cannot be shared with a shadow"
CONNECTS = "a primary and its shadow would claim the same peers, ports or KV pages"
NEEDS_DECODER = "the canary needs a decoder that generates text"


def refuse(*rows: tuple[object, str, str]) -> None:
    """Each row is: whether it applies, the flag, and why recovery cannot work with it."""
    found = [f"{name}: {reason}" for applies, name, reason in rows if applies]
    if found:
        raise UsageError("recovery cannot be combined with " + "; or with ".join(found))
