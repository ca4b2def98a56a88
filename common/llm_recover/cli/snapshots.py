"""`llm-recover snapshot list`, `inspect`, `verify` and `prune`."""

import functools
import os
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

from llm_recover.errors import SnapshotError, UnusableSnapshotError, UsageError
from llm_recover.snapshot import dependencies
from llm_recover.snapshot.choice import require_fresh
from llm_recover.snapshot.store import Snapshot, SnapshotStore
from llm_recover.system.console import print_table, printable
from llm_recover.system.units import format_bytes


class _Entry(msgspec.Struct):
    name: str
    model: str = ""
    created: str = ""
    stored_bytes: int = 0
    problem: str | None = None


def progress_bar() -> Progress:
    columns = "{task.description}", BarColumn(), DownloadColumn(True), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True)


def print_list(directory: Path, as_json: bool) -> None:
    entries = [_describe(path) for path in SnapshotStore(directory, create=False).paths()]
    if as_json:
        return print(msgspec.json.encode(entries).decode())
    return print_table(
        ["name", "model", "created", "size", "state"],
        [
            [e.name, e.model, e.created, format_bytes(e.stored_bytes), e.problem or "usable"]
            for e in entries
        ],
    )


def inspect(directory: Path, name: str, as_json: bool) -> None:
    path = _only(SnapshotStore(directory, create=False), name)
    with closing(Snapshot(path)) as snapshot:
        manifest = snapshot.manifest
    if as_json:
        # A short secret could be guessed from its digest.
        named = {name: "" for name in manifest.facts if dependencies.is_users_value(name)}
        shown = msgspec.structs.replace(manifest, facts=manifest.facts | named)
        return print(msgspec.json.encode(shown).decode())
    entry, gpus = _describe(path), manifest.gpus
    weight_files = {file for plan in manifest.plans for file in plan.weights.files}
    small_files = sum(len(pin.digests) for pin in manifest.inputs or [])
    facts = {
        "Name": entry.name,
        "Model": f"{entry.model}, {len(manifest.plans)} rank(s), {manifest.canary.dtype}",
        "Created": entry.created,
        "State": entry.problem or "usable",
        "GPUs": f"{', '.join(gpus.models)}; driver {gpus.driver}" if gpus.models else "none",
        "Files": f"{len(weight_files)} of weights, {small_files} more of the model, "
        f"{len(manifest.images.files)} libraries and modules",
        "Also depends on": ", ".join(manifest.facts),
    }
    print("".join(f"{label}: {printable(value)}\n" for label, value in facts.items()))
    return print_table(
        ["archive", "size", "stored"],
        [
            [n, format_bytes(a.size), format_bytes(a.stored_size)]
            for n, a in manifest.archives.items()
        ],
    )


def verify(directory: Path, name: str) -> None:
    damaged = 0
    for path in _matching(SnapshotStore(directory, create=False), name):
        try:
            with closing(Snapshot(path)) as snapshot, progress_bar() as bar:
                total = sum(archive.size for archive in snapshot.manifest.archives.values())
                snapshot.verify(
                    functools.partial(bar.advance, bar.add_task(path.name, total=total))
                )
            print(f"{path.name}: whole")
        except UnusableSnapshotError as error:
            print(f"{path.name}: {printable(error)}")
            damaged += 1
    if damaged:
        raise SnapshotError(f"{damaged} snapshot(s) are damaged; `snapshot prune NAME` removes one")


def prune(directory: Path, name: str, everything: bool) -> None:
    store = SnapshotStore(directory, create=False)
    if name:
        doomed = [_only(store, name)]
    else:
        doomed = [path for path in store.paths() if everything or _describe(path).problem]
    for path in store.remove_unfinished():
        print(f"{path.name}: removed")
    for path in doomed:
        print(f"{path.name}: {'removed' if store.remove(path) else 'in use, so it stays'}")


def _describe(path: Path) -> _Entry:
    entry = _Entry(path.name)
    try:
        with closing(Snapshot(path)) as snapshot:
            manifest = snapshot.manifest
            entry.model = manifest.plans[0].weights.label.removesuffix(", rank 0")
            entry.created = datetime.fromtimestamp(manifest.created, UTC).isoformat("T", "seconds")
            entry.stored_bytes = sum(archive.stored_size for archive in manifest.archives.values())
            if reason := snapshot.why_replaced:
                raise UnusableSnapshotError(reason)
            dependencies.require_same_secrets(manifest.facts, os.environ)
            require_fresh(snapshot, [path.parent.resolve()])
    except UnusableSnapshotError as error:
        entry.problem = str(error)
    return entry


def _matching(store: SnapshotStore, name: str) -> list[Path]:
    paths = store.paths(Path(name).name)
    if not paths:
        which = f" whose name starts with {name!r}" if name else ""
        raise UsageError(f"{store.directory} has no snapshot{which}")
    return paths


def _only(store: SnapshotStore, name: str) -> Path:
    paths = _matching(store, name)
    if len(paths) > 1:
        raise UsageError(f"name one of these snapshots: {', '.join(path.name for path in paths)}")
    return paths[0]
