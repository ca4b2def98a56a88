"""With an LMCache server, the engine itself must copy its blocks.

By default the server would map the KV pages. It would then hold them after the engine has died, or
store what the next engine has written there.
"""

from llm_recover.engine.refusals import Row

_BY_THE_ENGINE = "engine_driven"
MODE_KEY = "lmcache.mp.mp_transfer_mode"
ENVIRONMENT = {"LMCACHE_MP_TRANSFER_MODE": _BY_THE_ENGINE}
FORCED = f"LMCACHE_MP_TRANSFER_MODE={_BY_THE_ENGINE}"
UNCHECKED = "LMCache's server: it must have --supported-transfer-mode auto"


def refusal_row(configured_mode: object) -> Row:
    return (
        configured_mode not in (None, _BY_THE_ENGINE),
        f"{MODE_KEY} {configured_mode}",
        "LMCache's server would map KV pages that outlive the engine",
    )
