"""Reads flags and a YAML `--config` as an engine's parser will, or refuses them by name."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from llm_recover.errors import UsageError

_CONFIG = "--config"
_OURS = "--recover-"
_OPPOSITES = ("--no-", "--disable-")  # an engine's parser makes up more of these than we know


class Spellings:
    """`parser` has the flags that we read, and `engine_flags` are all that the engine defines."""

    def __init__(self, parser: argparse.ArgumentParser, engine_flags: Collection[str]) -> None:
        self._read = parser._option_string_actions
        self._known = {*engine_flags, *self._read}

    def in_full(self, words: Sequence[str]) -> list[str]:
        spelled = []
        for word in words:
            typed, equals, value = word.partition("=")
            flag = self._flag(typed)
            if flag == _CONFIG and word != _CONFIG:
                raise UsageError(
                    f"the engine would accept {word} and not read the file; write {_CONFIG} FILE"
                )
            spelled.append(flag + equals + value)
        return spelled

    def from_yaml(self, path: str) -> list[str]:
        words = []
        for key, value in _load(path).items():
            flag = self._flag(f"--{key}")
            if flag in self._read:
                words += self._read_entry(flag, value, f"`{key}` in {path}")
            else:
                words += _other_entry(flag, value)
        return words

    def _flag(self, typed: str) -> str:
        """Engines take a flag's beginning for the flag, if it is the beginning of no other."""
        if not typed.startswith("--") or typed == "--":
            return typed
        flag = typed.replace("_", "-")
        if flag in self._known:
            return flag
        candidates = sorted(known for known in self._known if known.startswith(flag))
        concerns_us = any(candidate in self._read for candidate in candidates)
        if len(candidates) > 1 and concerns_us:
            raise UsageError(f"{typed} is ambiguous: it could be {', '.join(candidates)}")
        if len(candidates) == 1 and (concerns_us or not flag.startswith(_OPPOSITES)):
            return candidates[0]
        return flag

    def _read_entry(self, flag: str, value: object, entry: str) -> list[str]:
        is_ours = flag.startswith(_OURS)
        match value:
            case None if not is_ours:
                raise UsageError(f"{entry} has no value, which the engine would read as 'None'")
            case None | []:
                return []
            case [only]:
                return [f"{flag}={only}"]
            case [*_]:
                raise UsageError(
                    f"{entry} takes one value, not a list; where it takes several, "
                    "write them as one text with commas"
                )
            case bool() if self._read[flag].nargs == 0:
                return [flag] if value else []
            case bool() if not is_ours:  # one engine would leave it out, and another take the word
                raise UsageError(f"{entry} takes a value, and is no switch; give one or remove it")
        return [f"{flag}={value}"]


def _other_entry(flag: str, value: object) -> list[str]:
    """These words only tell one command from another. The engine reads the file itself."""
    match value:
        case None:
            return []
        case bool():
            return [flag if value else flag.replace("--", "--no-", 1)]
        case list():
            return [flag, *map(str, value)]
    return [f"{flag}={value}"]


def _load(path: str) -> dict[object, object]:
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read --config {path}: {error}") from error
    if config is None:
        return {}
    if not isinstance(config, dict):
        raise UsageError(f"--config {path} must hold a mapping of flag names to values")
    return config
