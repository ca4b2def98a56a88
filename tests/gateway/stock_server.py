"""An application that tells all that it sees, on uvicorn, alone and behind the gateway.

python -m tests.gateway.stock_server STOCK_PORT GATEWAY_PORT SOCKET
"""

import asyncio
import hashlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs

import uvicorn
import uvloop

from llm_recover.contract.plugin import Endpoint, Service
from llm_recover.engine.server.asgi import behind_gateway
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.options import Options


async def application(scope, receive, send):
    query = parse_qs(scope["query_string"].decode("latin-1"))
    body = b""
    while "early" not in query:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            break
    seen = {
        "method": scope["method"],
        "target": (scope["raw_path"] + b"?" + scope["query_string"]).decode("latin-1"),
        "headers": [[part.decode("latin-1") for part in pair] for pair in scope["headers"]],
        "client": scope["client"][0],
        "scheme": scope["scheme"],
        "body": hashlib.sha256(body).hexdigest(),
    }
    status = int(query.get("status", ["200"])[0])
    answer = b"" if status in (204, 304) else json.dumps(seen).encode()
    headers = [(b"content-type", b"text/plain"), (b"set-cookie", b"a"), (b"set-cookie", b"\xe9")]
    if answer and "streamed" not in query:
        headers.append((b"content-length", b"%d" % len(answer)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": answer[:9], "more_body": True})
    await send({"type": "http.response.body", "body": answer[9:]})


async def serve(stock_port, gateway_port, socket):
    async def is_healthy():
        return True

    quiet = {"lifespan": "off", "log_level": "error"}
    stock = uvicorn.Config(application, port=stock_port, **quiet)
    behind = uvicorn.Config(
        behind_gateway(application), uds=socket, timeout_keep_alive=3600, **quiet
    )
    gateway = Gateway(Service(Endpoint("127.0.0.1", gateway_port)), Options())
    engine = SimpleNamespace(http_socket=Path(socket), is_healthy=is_healthy, has_work=None)
    gateway.switch.route_to(Upstream(engine, lambda: None))
    await gateway.start()
    await asyncio.gather(uvicorn.Server(behind).serve(), uvicorn.Server(stock).serve())


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
