"""The options. Each is a flag, `--recover-shadows`, and a variable, `LLM_RECOVER_SHADOWS`."""

import argparse
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from llm_recover.early import OFF_WORDS
from llm_recover.errors import UsageError
from llm_recover.gms.protocol import MAX_WAIT_SECONDS
from llm_recover.system.units import MIB

ENABLE_VARIABLE = "LLM_RECOVER"
CPU_VARIABLE = "LLM_RECOVER_CPU"
# Before our names in a parsed command line, which may hold an engine's own flags too.
_DESTINATION = "recover_"

_ON_WORDS = ("1", "true", "yes", "on")
_SWITCH_WORDS = _ON_WORDS + OFF_WORDS
_NO_PATH_WORDS = (*OFF_WORDS, "none", "null", "")
# Whoever writes a smaller number alone means gigabytes, megabytes or a share.
_SMALLEST_SIZE_WITHOUT_UNIT = 16 * MIB

_Value = TypeVar("_Value")


# Each parser's ValueError completes the sentence "the option must be ...".


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise ValueError("1 or 0 (true, yes, on; false, no, off)")
    return text.lower() in _ON_WORDS


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= MAX_WAIT_SECONDS:
        raise ValueError(f"a number of seconds above 0 and up to {MAX_WAIT_SECONDS}")
    return seconds


def _size(text: str) -> int:
    """As in vLLM, `4G` and `4GiB` are binary and `4g` and `4GB` are decimal."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?B|i)?|B)?", text, re.IGNORECASE)
    if not match or not float(match[1]):
        raise ValueError("a size above 0, such as 4GiB or 512MiB")
    number, prefix, suffix = match.groups("")
    if not prefix and float(number) < _SMALLEST_SIZE_WITHOUT_UNIT:
        raise ValueError("a size with its unit, such as 4GiB or 512MiB")
    is_binary = suffix.lower().startswith("i") or (prefix.isupper() and not suffix)
    base = 1024 if is_binary else 1000
    exponent = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * base**exponent)


def _path(text: str) -> Path | None:
    if text.lower() in _NO_PATH_WORDS:
        return None
    if text.lower() in _ON_WORDS:
        raise ValueError("a path, or `off`")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("a path whose ~ names a user") from None


def _paths(text: str) -> tuple[Path, ...]:
    paths = [_path(part.strip()) for part in text.split(",")]
    return tuple(path for path in paths if path)


def _option(default: object, parse: Callable[[str], object], metavar: str, about: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "about": about})


@dataclass(frozen=True)
class Options:
    shadows: int = _option(1, _count, "N", "Parked engines to keep; 0 is allowed.")
    dir: Path | None = _option(None, _path, "PATH", "Directory for sockets and logs.")
    wait_for_shadow: bool = _option(False, _switch, "", "Report ready only with a shadow parked.")
    gms_socket: tuple[Path, ...] = _option(
        (), _paths, "PATH", "Use this GMS, or a comma-separated list with one for each device."
    )
    shadow_memory: int | None = _option(
        None, _size, "SIZE", "Memory that each shadow may use on each GPU, instead of an estimate."
    )
    keep_kv: bool = _option(
        True, _switch, "", "Keep the KV cache across a failover, as by default."
    )
    fork: bool = _option(
        True, _switch, "", "Fork engines from a parent that has done their imports, as by default."
    )
    hang_timeout: float = _option(
        120.0, _seconds, "SECONDS", "Replace an engine that makes no progress for this long."
    )
    start_timeout: float = _option(
        3600.0, _seconds, "SECONDS", "Give up on an engine that takes longer to start."
    )
    hold_timeout: float = _option(
        600.0, _seconds, "SECONDS", "How long a request may wait for a recovery."
    )
    hold_limit: int = _option(10_000, _count, "N", "How many requests may wait for a recovery.")
    drain_timeout: float = _option(
        30.0, _seconds, "SECONDS", "How long requests may take to finish after SIGTERM."
    )
    peer_certificate: Path | None = _option(
        None, _path, "PATH", "What the hosts of one replica know each other by."
    )
    snapshot_dir: Path | None = _option(None, _path, "PATH", "Keep snapshots here. Needs root.")
    snapshot_limit: int | None = _option(
        None, _size, "SIZE", "The most that snapshots may take, instead of half of their disk."
    )
    snapshot_compression: bool = _option(True, _switch, "", "Compress snapshots, as by default.")
    snapshot_multi_gpu: bool = _option(
        False, _switch, "", "Also take snapshots of engines that use several GPUs."
    )
    criu: Path | None = _option(None, _path, "PATH", "The CRIU program, instead of that on PATH.")

    @property
    def captures_several_gpus(self) -> bool:
        return self.snapshot_dir is not None and self.snapshot_multi_gpu


def _flag(name: str, prefix: str = "recover-") -> str:
    return f"--{prefix}{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"{ENABLE_VARIABLE}_{name.upper()}"


def _parse(parse: Callable[[str], _Value], text: str, origin: str) -> _Value:
    try:
        return parse(text.strip())
    except ValueError as error:
        raise UsageError(f"{origin} must be {error}, not {text!r}") from None


def is_on(variable: str, environment: Mapping[str, str]) -> bool:
    text = environment.get(variable, "")
    if not text.strip():
        return False
    return _parse(_switch, text, variable)


def is_switched_off(environment: Mapping[str, str]) -> bool:
    """Then the engine runs as stock, whatever its command says of recovery."""
    is_set = bool(environment.get(ENABLE_VARIABLE, "").strip())
    return is_set and not is_on(ENABLE_VARIABLE, environment)


def add_flags(parser: "argparse._ActionsContainer", short: bool = False) -> None:
    """Add `--recover-*`, and with `short` also the names without that prefix."""
    prefixes = ["", "recover-"] if short else ["recover-"]
    for option in fields(Options):
        names = [_flag(option.name, prefix) for prefix in prefixes]
        about = option.metadata["about"]
        # A flag that is not given stays absent, so that its variable can apply.
        common: dict[str, Any] = {"dest": _DESTINATION + option.name, "default": argparse.SUPPRESS}
        if option.metadata["parse"] is _switch:
            parser.add_argument(*names, nargs="?", const="1", metavar="1|0", help=about, **common)
            opposites = [_flag(option.name, f"no-{prefix}") for prefix in prefixes]
            parser.add_argument(
                *opposites, action="store_const", const="0", help="The opposite.", **common
            )
        else:
            if option.default:
                about += f" Default: {option.default:g}."
            parser.add_argument(*names, metavar=option.metadata["metavar"], help=about, **common)


def with_switch_values(words: Sequence[str]) -> list[str]:
    """Add `=1` to each switch that is followed by anything but a value.

    A switch's value is optional, and argparse would take any next word for it, such as `vllm`.
    """
    switches = [option.name for option in fields(Options) if option.metadata["parse"] is _switch]
    switch_flags = {_flag(name, prefix) for name in switches for prefix in ("", "recover-")}
    completed = list(words)
    for index, (word, following) in enumerate(itertools.pairwise(words)):
        if word in switch_flags and following and following.lower() not in _SWITCH_WORDS:
            completed[index] = f"{word}=1"
    return completed


def given_flags(parsed: argparse.Namespace) -> dict[str, str]:
    """The options that `add_flags` found on a command line, as they were typed."""
    found = vars(parsed)
    flags = {}
    for option in fields(Options):
        key = _DESTINATION + option.name
        if key in found:
            flags[option.name] = str(found[key])
    return flags


def as_words(flags: Mapping[str, str]) -> list[str]:
    """The reverse of `given_flags`."""
    return [f"{_flag(name)}={text}" for name, text in flags.items()]


def resolve(flags: Mapping[str, str], environment: Mapping[str, str]) -> Options:
    """A flag beats a variable. An empty value counts as unset, but turns a path off."""
    values = {}
    for option in fields(Options):
        name = option.name
        variable = variable_of(name)
        parse = option.metadata["parse"]
        if name in flags and (flags[name].strip() or parse in (_path, _paths)):
            values[name] = _parse(parse, flags[name], _flag(name))
        elif environment.get(variable, "").strip():
            values[name] = _parse(parse, environment[variable], variable)
    options = Options(**values)
    if options.wait_for_shadow and not options.shadows:
        raise UsageError("--recover-wait-for-shadow would wait for ever with --recover-shadows 0")
    return options
