"""The command line. It imports no torch, so the supervisor can read a command with it too."""

import argparse
import re
from dataclasses import dataclass, fields
from typing import NoReturn

_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "KB": 10**3, "MB": 10**6, "GB": 10**9}


class SettingsError(Exception):
    """The command asks for what cannot be done."""


@dataclass(frozen=True)
class Settings:
    model: str
    revision: str | None
    host: str
    port: int
    device: str | None
    dtype: str | None
    seed: int
    max_model_len: int
    kv_cache_size: int | None


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__("python -m small_engine", allow_abbrev=False)
        add = self.add_argument
        add("model", help="a transformers checkpoint, or seeded:SIZE for random weights")
        add("--revision", help="of a model on the hub")
        add("--host", default="127.0.0.1")
        add("--port", type=int, default=8000)
        add("--device", choices=["cuda", "cpu"], help="default: a GPU, if there is one")
        add(
            "--dtype",
            choices=["bfloat16", "float16", "float32"],
            help="default: bfloat16 on a GPU, float32 on the CPU",
        )
        add("--seed", type=int, default=0, help="of a seeded model's weights")
        add("--max-model-len", type=_positive, default=512, help="the most tokens of one request")
        add("--kv-cache-size", type=parse_size, help="default: enough for 16 requests")

    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)


def read_settings(args: argparse.Namespace) -> Settings:
    return Settings(**{field.name: vars(args)[field.name] for field in fields(Settings)})


def parse_size(text: str) -> int:
    for unit, factor in _UNITS.items():
        if match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?{unit}", text, re.IGNORECASE):
            return int(float(match[1]) * factor)
    raise SettingsError(f"{text!r} is not a size such as 16MiB or 1.5GiB")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
