"""An engine that has been cut off leaves nothing behind in the gateway."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import aiohttp
import pytest

from llm_recover.gateway.upstream import Upstream


async def test_an_interrupted_answer_keeps_nothing_alive(tmp_path):
    async def begin_an_answer(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        await reader.read()
        writer.close()

    async def interrupted():
        upstream = Upstream(SimpleNamespace(http_socket=tmp_path / "s", has_work=None), None)
        answer = await upstream.session.get("http://engine/")
        with upstream.reading(answer):
            await upstream.cut_off()
            with pytest.raises(aiohttp.ClientError):
                await answer.read()
        return weakref.ref(upstream)

    async with await asyncio.start_unix_server(begin_an_answer, tmp_path / "s"):
        upstream = await interrupted()
    gc.collect()
    assert upstream() is None
