"""Lets a request that one command's engine has admitted go on under another's key and name."""

from contextlib import suppress

import msgspec

from llm_recover.contract.flags import Identity
from llm_recover.gateway.exchange import Exchange


def carry_over(exchange: Exchange, old: Identity, new: Identity) -> None:
    """Only for a request with a journal: that proves that an engine has accepted its key."""
    assert exchange.journal
    given = exchange.authorization or exchange.request.headers.get("Authorization", "")
    if new.keys and given.partition(" ")[2] not in new.keys:
        exchange.authorization = f"Bearer {new.keys[0]}"
    if not new.names or set(old.names) <= set(new.names):
        return
    with suppress(msgspec.DecodeError, KeyError, RecursionError):
        fields = msgspec.json.decode(bytes(exchange.body.data), type=dict[str, msgspec.Raw])
        name = msgspec.json.decode(fields["model"], type=str)
        if name in old.names and name not in new.names:
            exchange.body.replace(msgspec.json.encode({**fields, "model": new.names[0]}))
