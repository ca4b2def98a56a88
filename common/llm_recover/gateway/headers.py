"""Which headers of a request and of an answer pass the gateway."""

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from llm_recover.contract.http import CLIENT_HEADER, describe_client
from llm_recover.resume.frames import JOURNAL_HEADER, REPEAT_HEADER, TICKET_HEADER

_HOP_BY_HOP = (
    "connection",
    "expect",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    JOURNAL_HEADER,
    REPEAT_HEADER,
    TICKET_HEADER,
)


def end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """A copy without the headers that concern only one connection."""
    kept = headers.copy()
    named = ",".join(headers.getall("connection", ())).split(",")
    for name in (*_HOP_BY_HOP, *named):
        kept.popall(name.strip(), None)
    return kept


def for_engine(request: web.BaseRequest) -> tuple[URL, CIMultiDict[str]]:
    """The URL and the headers with which a client's request goes to an engine."""
    headers = end_to_end(request.headers)
    headers.popall("content-length", None)
    peer = request.transport.get_extra_info("peername") if request.transport else None
    headers[CLIENT_HEADER] = describe_client(request.secure, peer)
    path = request.rel_url.raw_path
    url = URL.build(
        scheme="http",
        host="engine",
        path=path if path.startswith("/") else f"/{path}",  # aiohttp cannot send `OPTIONS *`
        query_string=request.rel_url.raw_query_string,
        encoded=True,
    )
    return url, headers
