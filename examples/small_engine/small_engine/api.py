"""The HTTP server: OpenAI's `/v1/completions`, `/v1/models` and `/health`."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from http import HTTPStatus
from typing import Annotated

import msgspec
import uvicorn
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from small_engine.cache import CacheLayout
from small_engine.choices import Choice, choices_of, joined
from small_engine.generation import Generate, Job
from small_engine.models import Recipe
from small_engine.scheduler import Scheduler

_NotNegative = Meta(ge=0)


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False


class Completion(Struct, forbid_unknown_fields=True):
    prompt: str | list[Annotated[int, _NotNegative]]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    temperature: Annotated[float, _NotNegative] = 1
    seed: int | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None


class Api:
    def __init__(self, recipe: Recipe, layout: CacheLayout, generate: Generate) -> None:
        self._recipe = recipe
        self._layout = layout
        self._generate = generate
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/v1/models", self._models),
                Route("/v1/completions", self._complete, methods=["POST"]),
            ],
            exception_handlers={HTTPException: _refuse},
        )

    async def _health(self, _: Request) -> Response:
        return Response()

    async def _models(self, _: Request) -> Response:
        usable_slots = self._layout.slots - 1  # all but the idle slot
        model = {
            "id": self._recipe.name,
            "object": "model",
            "max_model_len": self._recipe.context,
            "kv_cache_tokens": usable_slots * self._recipe.context,
        }
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        try:
            asked = msgspec.json.decode(await request.body(), type=Completion)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
        job = self._job(asked)
        head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._recipe.name,
        }
        with_logprobs = asked.logprobs is not None
        pieces = choices_of(self._generate(job), self._recipe.tokenizer, with_logprobs)
        if asked.stream:
            events = _events(head, pieces, job, asked.stream_options or StreamOptions())
            return StreamingResponse(events, media_type="text/event-stream")
        whole = [piece async for piece in pieces]
        answer = head | {"choices": [joined(whole)], "usage": _usage(job, len(whole))}
        return Response(msgspec.json.encode(answer), media_type="application/json")

    def _job(self, asked: Completion) -> Job:
        recipe = self._recipe
        prompt = asked.prompt
        if asked.model not in (None, recipe.name):
            raise HTTPException(HTTPStatus.NOT_FOUND, f"the only model here is {recipe.name}")
        tokens = recipe.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not tokens:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "the prompt is empty")
        if max(tokens) >= recipe.config.vocab_size:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"there is no token {max(tokens)}")
        if len(tokens) + asked.max_tokens > recipe.context:
            raise HTTPException(
                HTTPStatus.BAD_REQUEST,
                f"{len(tokens)} tokens of prompt and {asked.max_tokens} of output "
                f"do not fit a context of {recipe.context}",
            )
        return Job(
            prompt=tokens,
            max_tokens=asked.max_tokens,
            temperature=asked.temperature,
            seed=secrets.randbits(63) if asked.seed is None else asked.seed,
            end_tokens=frozenset() if asked.ignore_eos else recipe.end_tokens,
            alternatives=asked.logprobs or 0,
            is_streamed=asked.stream,
        )


async def run_server(config: uvicorn.Config, scheduler: Scheduler) -> None:
    """Until the server is told to stop. A failed step ends it at once, with that exception."""
    serving = asyncio.create_task(uvicorn.Server(config).serve())
    stepping = asyncio.create_task(scheduler.run())
    ended, _ = await asyncio.wait([serving, stepping], return_when=asyncio.FIRST_COMPLETED)
    ended.pop().result()


async def _events(
    head: dict[str, object], pieces: AsyncGenerator[Choice, None], job: Job, options: StreamOptions
) -> AsyncGenerator[bytes, None]:
    count = 0
    async with aclosing(pieces):
        async for piece in pieces:
            count += 1
            yield _event(head | {"choices": [piece]})
    if options.include_usage:
        yield _event(head | {"choices": [], "usage": _usage(job, count)})
    yield b"data: [DONE]\n\n"


def _event(body: dict[str, object]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def _usage(job: Job, generated: int) -> dict[str, int]:
    prompt = len(job.prompt)
    total = prompt + generated
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}


async def _refuse(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    body = {"message": error.detail, "type": "invalid_request_error", "code": error.status_code}
    return JSONResponse({"error": body}, error.status_code)
