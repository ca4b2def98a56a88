"""SGLang's outputs for one generation, as steps that hold only what is new."""

from collections import Counter
from typing import Any

from msgspec import Struct

Output = dict[str, Any]

_LOGPROB_LISTS = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
_HANDLED_APART = ("id", "text", "output_ids", "meta_info", *_LOGPROB_LISTS)
# Keys of `meta_info` that describe the prefill. A resumed request keeps those of its first one.
_PREFILL_PREFIXES = ("input_", "cached_tokens")


class OutputStep(Struct, array_like=True, omit_defaults=True):
    text: str | None
    tokens: list[int]
    changed: dict[str, Any]  # in `meta_info`
    logprobs: dict[str, list[Any]] = {}
    removed: list[str] = []
    others: dict[str, Any] = {}  # changed beside `meta_info`

    @property
    def is_last(self) -> bool:
        return self.changed.get("finish_reason") is not None


class OutputSoFar:
    """The routes get every output from here, so that a replayed one cannot differ."""

    def __init__(self, rid: str, incremental: bool) -> None:
        self._incremental = incremental
        self._text = ""
        self._tokens: list[int] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._meta: dict[str, Any] = {"id": rid}
        self._others: dict[str, Any] = {}
        self._frozen_prefixes: tuple[str, ...] = ()
        self._received: Counter[str] = Counter()  # from this engine, in incremental outputs

    def replay(self, step: OutputStep) -> Output:
        self._frozen_prefixes = _PREFILL_PREFIXES
        return self.take(step)

    def step_to(self, output: Output) -> OutputStep:
        """What is new in `output`. After a resumption it begins with what was replayed."""
        meta = output["meta_info"]
        # The lists are SGLang's own, and may have grown since it made this output.
        count = meta.get("completion_tokens", 0)
        if count < len(self._tokens):  # it was aborted before the scheduler had reported them
            meta = meta | {"completion_tokens": len(self._tokens)}
        text = output.get("text")
        if text:
            text = self._unseen("text", text, len(self._text), None)
        tokens = self._unseen("output_ids", output.get("output_ids", []), len(self._tokens), count)
        logprobs = {}
        for key in _LOGPROB_LISTS:
            if key in meta:
                known = len(self._logprobs.get(key, ()))
                logprobs[key] = self._unseen(key, meta[key], known, count)
        frozen = self._frozen_prefixes
        changes = _changes(meta, self._meta)
        changed = {key: value for key, value in changes.items() if not key.startswith(frozen)}
        removed = [key for key in self._meta if key not in meta and not key.startswith(frozen)]
        others = _changes(output, self._others)
        return OutputStep(text, tokens, changed, logprobs, removed, others)

    def take(self, step: OutputStep) -> Output:
        """Add the step, and return the output that SGLang would have made of it."""
        self._tokens += step.tokens
        for key, scores in step.logprobs.items():
            self._logprobs.setdefault(key, []).extend(scores)
        self._meta |= step.changed
        for key in step.removed:
            del self._meta[key]
        self._others |= step.others
        output: Output = {}
        if step.text is not None:
            self._text += step.text
            output["text"] = step.text if self._incremental else self._text
        output["output_ids"] = step.tokens if self._incremental else self._tokens
        output["meta_info"] = self._meta | (step.logprobs if self._incremental else self._logprobs)
        return output | self._others

    def _unseen(self, key: str, values: Any, known: int, total: int | None) -> Any:
        """The text or list `values`, without the first `known` items of the whole generation."""
        if not self._incremental:
            return values[known:total]
        start = max(known - self._received[key], 0)
        self._received[key] += len(values)
        return values[start:]


def _changes(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in new.items()
        if key not in _HANDLED_APART and (key not in old or not _same(old[key], value))
    }


def _same(old: object, new: object) -> bool:
    # Identity is quick, and a long prompt's log-probabilities come with every output.
    return old is new or old == new
