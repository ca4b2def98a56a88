"""`llm-recover snapshot list`, `inspect`, `verify` and `prune`."""

import asyncio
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
from llm_recover.snapshot.relocation import Whereabouts
from llm_recover.snapshot.store import Snapshot, SnapshotStore
from llm_recover.system.console import print_table, printable
from llm_recover.system.units import format_bytes


class _Listing(msgspec.Struct):
    """One snapshot, as `list` shows it."""

    name: str
    model: str = ""
    created: str = ""
    stored_bytes: int = 0
    problem: str | None = None


def progress_bar() -> Progress:
    size = DownloadColumn(binary_units=True)
    columns = ("{task.description}", BarColumn(), size, TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True)


def print_list(directory: Path, as_json: bool) -> None:
    listings = [_describe(path) for path in SnapshotStore(directory, create=False).paths()]
    if as_json:
        print(msgspec.json.encode(listings).decode())
        return
    rows = []
    for listing in listings:
        size = format_bytes(listing.stored_bytes)
        state = listing.problem or "usable"
        rows.append([listing.name, listing.model, listing.created, size, state])
    print_table(["name", "model", "created", "size", "state"], rows)


def inspect(directory: Path, name: str, as_json: bool) -> None:
    path = _only_match(SnapshotStore(directory, create=False), name)
    with closing(Snapshot(path)) as snapshot:
        manifest = snapshot.manifest
    if as_json:
        # Of the user's values only the names are shown: a digest can give a short secret away.
        blanked = {fact: "" for fact in manifest.facts if dependencies.is_users_value(fact)}
        shown = msgspec.structs.replace(manifest, facts=manifest.facts | blanked)
        print(msgspec.json.encode(shown).decode())
        return
    listing = _describe(path)
    gpus = manifest.gpus
    weight_files = {file for plan in manifest.plans for file in plan.weights.files}
    small_files = sum(len(pin.digests) for pin in manifest.inputs or [])
    facts = {
        "Name": listing.name,
        "Model": f"{listing.model}, {len(manifest.plans)} rank(s), {manifest.canary.dtype}",
        "Created": listing.created,
        "State": listing.problem or "usable",
        "GPUs": f"{', '.join(gpus.models)}; driver {gpus.driver}" if gpus.models else "none",
        "Files": f"{len(weight_files)} of weights, {small_files} more of the model, "
        f"{len(manifest.images.files)} libraries and modules",
        "Also depends on": ", ".join(manifest.facts),
    }
    print("".join(f"{label}: {printable(value)}\n" for label, value in facts.items()))
    rows = [
        [archive_name, format_bytes(archive.size), format_bytes(archive.stored_size)]
        for archive_name, archive in manifest.archives.items()
    ]
    print_table(["archive", "size", "stored"], rows)


def verify(directory: Path, name: str) -> None:
    damaged = 0
    for path in _matching(SnapshotStore(directory, create=False), name):
        try:
            with closing(Snapshot(path)) as snapshot, progress_bar() as bar:
                total = sum(archive.size for archive in snapshot.manifest.archives.values())
                task = bar.add_task(path.name, total=total)
                snapshot.verify(functools.partial(bar.advance, task))
            print(f"{path.name}: whole")
        except UnusableSnapshotError as error:
            print(f"{path.name}: {printable(error)}")
            damaged += 1
    if damaged:
        raise SnapshotError(f"{damaged} snapshot(s) are damaged; `snapshot prune NAME` removes one")


def prune(directory: Path, name: str, everything: bool) -> None:
    store = SnapshotStore(directory, create=False)
    if name:
        to_remove = [_only_match(store, name)]
    else:
        to_remove = [path for path in store.paths() if everything or _describe(path).problem]
    for path in store.remove_unfinished():
        print(f"{path.name}: removed")
    for path in to_remove:
        if store.remove(path):
            print(f"{path.name}: removed")
        else:
            print(f"{path.name}: in use, so it stays")


def _describe(path: Path) -> _Listing:
    listing = _Listing(path.name)
    try:
        with closing(Snapshot(path)) as snapshot:
            manifest = snapshot.manifest
            listing.model = manifest.plans[0].weights.label.removesuffix(", rank 0")
            listing.created = datetime.fromtimestamp(manifest.created, UTC).isoformat(
                "T", "seconds"
            )
            listing.stored_bytes = sum(
                archive.stored_size for archive in manifest.archives.values()
            )
            if reason := snapshot.why_replaced:
                raise UnusableSnapshotError(reason)
            dependencies.require_same_secrets(manifest.facts, os.environ)
            asyncio.run(require_fresh(snapshot, Whereabouts([path.parent.resolve()])))
    except UnusableSnapshotError as error:
        listing.problem = str(error)
    return listing


def _matching(store: SnapshotStore, name: str) -> list[Path]:
    paths = store.paths(Path(name).name)
    if not paths:
        which = f" whose name starts with {name!r}" if name else ""
        raise UsageError(f"{store.directory} has no snapshot{which}")
    return paths


def _only_match(store: SnapshotStore, name: str) -> Path:
    paths = _matching(store, name)
    if len(paths) > 1:
        raise UsageError(f"name one of these snapshots: {', '.join(path.name for path in paths)}")
    return paths[0]
