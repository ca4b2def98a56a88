"""SGLang's outputs for one generation, as steps that hold only what is new."""

from collections import Counter
from typing import Any

from msgspec import Struct

Output = dict[str, Any]

_LOGPROB_LISTS = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
_NOT_PLAIN = ("id", "text", "output_ids", "meta_info", *_LOGPROB_LISTS)
# A second prefill must not change these.
_OF_THE_PREFILL = ("input_", "cached_tokens")


class Step(Struct, array_like=True, omit_defaults=True):
    text: str | None
    tokens: list[int]
    changed: dict[str, Any]  # in `meta_info`
    logprobs: dict[str, list[Any]] = {}
    removed: list[str] = []
    others: dict[str, Any] = {}  # changed beside `meta_info`

    @property
    def is_last(self) -> bool:
        return self.changed.get("finish_reason") is not None


class Answer:
    """The routes get every output from here, so that a replayed one cannot differ."""

    def __init__(self, rid: str, incremental: bool) -> None:
        self._incremental = incremental
        self._text = ""
        self._tokens: list[int] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._meta: dict[str, Any] = {"id": rid}
        self._others: dict[str, Any] = {}
        self._fixed: tuple[str, ...] = ()
        self._received: Counter[str] = Counter()  # from this engine, in incremental outputs

    def replay(self, step: Step) -> Output:
        self._fixed = _OF_THE_PREFILL
        return self.take(step)

    def step_to(self, output: Output) -> Step:
        """A seeded generation's output begins with its seed."""
        meta = output["meta_info"]
        # The lists are SGLang's own, and may have grown since it made this output.
        count = meta.get("completion_tokens", 0)
        text = output.get("text")
        return Step(
            text and self._unseen("text", text, len(self._text), None),
            self._unseen("output_ids", output.get("output_ids", []), len(self._tokens), count),
            {k: v for k, v in _changes(meta, self._meta).items() if not k.startswith(self._fixed)},
            {
                key: self._unseen(key, meta[key], len(self._logprobs.get(key, ())), count)
                for key in _LOGPROB_LISTS
                if key in meta
            },
            [key for key in self._meta if key not in meta and not key.startswith(self._fixed)],
            _changes(output, self._others),
        )

    def take(self, step: Step) -> Output:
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
        if not self._incremental:
            return values[known:total]
        start = max(known - self._received[key], 0)
        self._received[key] += len(values)
        return values[start:]


def _changes(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in new.items()
        if key not in _NOT_PLAIN and (key not in old or not _same(old[key], value))
    }


def _same(old: object, new: object) -> bool:
    return old is new or old == new  # a long prompt's log-probabilities come with every output
