"""A connection is closed for idleness at no turn of the loop between a request and its answer."""

import asyncio
import socket

from aiohttp import web

from llm_recover.gateway.connection import Connection


async def test_a_request_that_has_come_is_answered():
    async def handle(_):
        return web.Response(text="answered")

    ours, theirs = socket.socketpair()
    server = web.Server(handle)
    loop = asyncio.get_running_loop()
    with theirs:
        theirs.sendall(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
        transport, connection = await loop.connect_accepted_socket(
            lambda: Connection(server, lambda _: None), ours
        )
        for _ in range(50):
            connection.close_if_idle_for(0)
            await asyncio.sleep(0)
        assert theirs.recv(4096).endswith(b"answered")
        assert transport.is_closing()
