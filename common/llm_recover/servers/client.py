"""A client of an OpenAI-style server on a loopback port, which notes when each piece arrives."""

import http.client
import itertools
import json
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from llm_recover.errors import RecoverError

_QUOTED_BYTES = 300


class RequestError(RecoverError):
    """A request was refused, or its answer broke off."""


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float
    best: Mapping[str, float]  # the likeliest tokens in its place


@dataclass
class Answer:
    pieces: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of each piece, by `perf_counter`
    tokens: list[Token] = field(default_factory=list)  # if log-probabilities were asked for
    finish_reason: str | None = None
    error: str | None = None
    prompt_tokens: int | None = None  # if the usage was asked for
    asked_at: float = field(default_factory=time.perf_counter)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.asked_at

    def longest_pause(self, after: float = 0) -> float:
        """The longest wait between two pieces, among the waits that ended `after` that time."""
        pairs = itertools.pairwise(self.times)
        return max((later - earlier for earlier, later in pairs if later > after), default=0)


@dataclass(frozen=True)
class CompletionClient:
    port: int
    api_key: str | None = None
    tls: bool = False
    timeout: float = 120  # for each read

    def get(self, path: str) -> str:
        with self._response("GET", path) as response:
            return response.read().decode(errors="replace")

    def stream(
        self,
        request: Mapping[str, object],
        on_piece: Callable[[Answer], None] = lambda _: None,
    ) -> Answer:
        """A chat if the request has messages. A failure is in the answer's `error`."""
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        answer = Answer()
        try:
            for event in self._events(path, {**request, "stream": True}):
                if usage := event.get("usage"):
                    answer.prompt_tokens = usage["prompt_tokens"]
                for choice in event.get("choices", []):
                    had_output = _add_output(answer, choice)
                    if had_output:
                        on_piece(answer)
            if answer.finish_reason not in ("stop", "length"):
                raise RequestError(f"the stream's finish reason was {answer.finish_reason}")
        except RequestError as error:
            answer.error = str(error)
        return answer

    def _events(self, path: str, request: Mapping[str, object]) -> Iterator[dict[str, Any]]:
        with self._response("POST", path, json.dumps(request)) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                event = json.loads(data)
                if "error" in event:
                    raise RequestError(f"the stream was cut: {event['error']}")
                yield event
        raise RequestError("the stream was cut: it has no [DONE]")

    @contextmanager
    def _response(
        self, method: str, path: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        try:
            with closing(self._connection()) as connection:
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                if response.status != http.HTTPStatus.OK:
                    said = response.read(_QUOTED_BYTES).decode(errors="replace")
                    raise RequestError(f"{path} answered {response.status}: {said}")
                yield response
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise RequestError(f"the answer from {path} was cut: {error!r}") from error

    def _connection(self) -> http.client.HTTPConnection:
        if not self.tls:
            return http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.timeout)
        # The server is our own child, and its certificate is for its public name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=self.timeout, context=context
        )


def _add_output(answer: Answer, choice: Mapping[str, Any]) -> bool:
    """Whether the choice held any output."""
    answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
    text = choice["delta"].get("content") if "delta" in choice else choice["text"]
    scores = choice.get("logprobs") or {}
    columns = [scores.get(name) or [] for name in ("tokens", "token_logprobs", "top_logprobs")]
    tokens = [Token(token, score, best or {}) for token, score, best in zip(*columns, strict=False)]
    if not text and not tokens:
        return False
    answer.pieces.append(text or "")
    answer.times.append(time.perf_counter())
    answer.tokens += tokens
    return True
