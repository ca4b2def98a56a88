"""What a protected prefill server adds to SGLang's bootstrap port.

GET on a room answers at once with a head that names the engine. The body follows when the request
has ended, and says whether its KV was sent. DELETE says that no decode server will come.
"""

ROUTE = "/llm-recover/rooms/{room}"
ENGINE_HEADER = "x-llm-recover-engine"
SENT = b"sent"
NOT_SENT = b"not sent"
