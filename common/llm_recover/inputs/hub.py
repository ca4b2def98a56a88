"""Asks the Hugging Face hub which commit a name stands for.

It does so in a process of its own, `python -m llm_recover.inputs.hub NAME REVISION KIND FILE...`,
so that the supervisor does not carry the hub's library.
"""

import glob
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from llm_recover.contract.pins import Input, Pin
from llm_recover.errors import RecoverError
from llm_recover.system.processes import Child
from llm_recover.system.waiting import running_timeout

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.jinja", "*.py", "*.txt", "*.model", "*.model.*", "*.tiktoken"]
_ADAPTER_FILES = ["*.json", "adapter_*", "new_embeddings.*"]
_TIMEOUT_SECONDS = 1800


def may_hold(source: Input) -> bool:
    """Whether the input's name could be that of a repository on the hub."""
    return source.hub is not None and _REPOSITORY.fullmatch(source.name) is not None


def is_offline(environment: Mapping[str, str]) -> bool:
    value = environment.get("HF_HUB_OFFLINE") or environment.get("TRANSFORMERS_OFFLINE", "")
    return value.upper() in ("1", "ON", "YES", "TRUE")


async def fetch(source: Input, environment: Mapping[str, str], also: Iterable[str] = ()) -> Path:
    """The commit's folder in the cache, with the small files and those that `also` names.

    As in the engines, the cache answers when the hub does not.
    """
    command = [sys.executable, "-P", "-m", __name__, source.name, _revision(source), source.kind]
    command += also
    failure = f"{source.name} is not on this disk, and cannot be had from the hub"
    helper = Child(command, environment={**environment, "HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    try:
        async with running_timeout(_TIMEOUT_SECONDS):
            status = await helper.wait()
    except TimeoutError:
        raise RecoverError(f"{failure} within {_TIMEOUT_SECONDS} s") from None
    finally:
        await helper.close()
    last_line = helper.lines[-1] if helper.lines else ""
    if status != 0:
        raise RecoverError(f"{failure}: {last_line}")
    return Path(last_line)


def cached_commit(pin: Pin) -> str | None:
    """What the pin's revision stood for when the hub was last asked from this machine."""
    assert pin.origin is not None
    repository = Path(pin.origin).parents[1]  # the origin is REPOSITORY/snapshots/COMMIT
    with suppress(FileNotFoundError):
        return (repository / "refs" / _revision(pin.input)).read_text()
    return pin.commit


def weights_folder(pin: Pin) -> Path | None:
    """The commit's folder under the engine's own download directory, if it has one."""
    assert pin.origin is not None
    if pin.input.hub and pin.input.hub.download_dir:
        within_cache = Path(pin.origin).parts[-3:]  # REPOSITORY/snapshots/COMMIT
        return Path(pin.input.hub.download_dir, *within_cache).expanduser()
    return None


def _revision(source: Input) -> str:
    if source.hub and source.hub.revision:
        return source.hub.revision
    return "main"


def _download(name: str, revision: str, kind: str, *also: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    usual = _ADAPTER_FILES if kind == "adapter" else _SMALL_FILES
    patterns = [*usual, *map(glob.escape, also)]
    try:
        return snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="checkpoint-*"
        )
    except LocalEntryNotFoundError as error:
        # The cache may lack files that no engine reads.
        with suppress(LocalEntryNotFoundError):
            return snapshot_download(
                name, revision=revision, allow_patterns=[], local_files_only=True
            )
        raise error from None


if __name__ == "__main__":
    try:
        print(_download(*sys.argv[1:]), flush=True)
    except (OSError, ValueError) as failed:
        sys.exit(" ".join(str(failed).split()))
