"""The records of a replica's last failures, each in a file. They outlast the replica."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from llm_recover.archive.files import create_private
from llm_recover.contract.failures import FailureRecord

KEPT = 20
FOLDER = "failures"  # in a directory that the user has chosen


def default_root() -> Path:
    """It has a folder for each replica without a directory of the user's choice."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state) / "llm-recover" / FOLDER


def write(folder: Path, record: FailureRecord) -> None:
    """It replaces an earlier state of that record."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{record.time:.6f}-{record.engine}.json"
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with create_private(draft) as file:
        file.write(msgspec.json.encode(record))
    draft.replace(path)
    _remove_surplus(folder)


def read(folder: Path) -> list[FailureRecord]:
    """The oldest first."""
    return list(_by_path(folder).values())


def _by_path(folder: Path) -> dict[Path, FailureRecord]:
    found = {}
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError, msgspec.DecodeError):  # removed meanwhile, or a stranger's
            found[path] = msgspec.json.decode(path.read_bytes(), type=FailureRecord)
    return dict(sorted(found.items(), key=lambda entry: entry[1].time))


def _remove_surplus(folder: Path) -> None:
    """Shadows that fail again and again must not push out the crash that began it."""
    records = _by_path(folder)
    while len(records) > KEPT:
        of_shadows = [path for path, record in records.items() if record.state != "serving"]
        oldest = of_shadows[0] if len(of_shadows) > KEPT // 2 else next(iter(records))
        oldest.unlink(missing_ok=True)
        del records[oldest]
