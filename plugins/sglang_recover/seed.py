"""How a resumed request carries its earlier output, its *seed*, to its scheduler.

It must travel inside the request, which alone goes to the right data-parallel rank, and may
overtake any other message. SGLang's requests have no field to spare, so it borrows the routing key.
A client can set that too, but does not know the engine's secret.
"""

import msgspec


def wrap(secret: str, tokens: list[int], routing_key: str | None) -> str:
    return secret + msgspec.json.encode([tokens, routing_key]).decode()


def unwrap(secret: str, routing_key: str | None) -> tuple[list[int], str | None]:
    """The seed, which may be empty, and the client's own key."""
    if not (isinstance(routing_key, str) and routing_key.startswith(secret)):
        return [], routing_key
    return msgspec.json.decode(routing_key[len(secret) :], type=tuple[list[int], str | None])
