"""An engine's flags, as far as the supervisor must understand them to compare two commands."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

BEFORE_ANY_FLAG = "the model"
KEY_FLAG = "--api-key"
NAME_FLAG = "--served-model-name"
MODEL_FLAGS = ("--model", "--model-path", BEFORE_ANY_FLAG)

_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class FlagKinds:
    """What a reload makes of each flag's change. One that is in none may change anything."""

    fixed: Collection[str] = ()  # the first engine has divided the devices and their memory by them
    of_model: Collection[str] = ()  # the model then computes other values
    of_text: Collection[str] = ()  # other text for the same tokens, or the reverse
    harmless: Collection[str] = ()  # they change no answer and no byte of the KV cache
    context: str | None = None  # the longest request
    key_variable: str | None = None  # it stands in for `KEY_FLAG`


@dataclass(frozen=True)
class Identity:
    """What a request must name to be served. The first of each is the main one."""

    keys: Sequence[str] = ()
    names: Sequence[str] = ()


def values_by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """Their order does not count, nor whether a value follows a space or an equals sign."""
    values: dict[str, list[str]] = {}
    flag = BEFORE_ANY_FLAG
    for word in words:
        if match := _FLAG.fullmatch(word):
            flag = match[1]
            values[flag] = [] if match[2] is None else [match[2]]  # the last one counts
        else:
            values.setdefault(flag, []).append(word)
    return values


def model_in(words: Sequence[str]) -> str | None:
    values = values_by_flag(words)
    return next((values[flag][0] for flag in MODEL_FLAGS if values.get(flag)), None)


def plain_name(flag: str) -> str:
    """That of `--flag` for `--no-flag`, and for `--flag.part`."""
    return re.sub(r"^--no-", "--", flag.partition(".")[0])
