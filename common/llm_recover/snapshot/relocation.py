"""Finds a snapshot's inputs on this machine, where they may be copies and lie elsewhere."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from llm_recover.contract.pins import Pin, PinnedLink
from llm_recover.contract.plans import RankPlan
from llm_recover.errors import RecoverError, UnusableSnapshotError
from llm_recover.gms.fingerprint import changed_files, files_identity
from llm_recover.inputs import hub, origins
from llm_recover.snapshot import contents
from llm_recover.snapshot.manifest import Folder, Manifest


@dataclass(frozen=True)
class Whereabouts:
    """Where to look. By default that is where each input was, and the hub is not asked."""

    own_folders: Collection[Path]  # the replica's, which are no part of an input that holds them
    moved: Mapping[str, Folder] = field(default_factory=dict)  # by their paths at the capture
    hub_environment: Mapping[str, str] | None = None


def weight_files(pins: list[Pin], plans: list[RankPlan]) -> dict[str, str]:
    """The identity of each file that is linked and not copied, by its real path."""
    linked = {link.target: link.identity for pin in pins for link in pin.links.values()}
    loaded = {file: identity for plan in plans for file, identity in plan.weights.files.items()}
    return {file: identity for file, identity in (linked | loaded).items() if identity}


async def find_inputs(
    manifest: Manifest, where: Whereabouts, notes: Path
) -> tuple[list[Pin], list[RankPlan]]:
    """Its pins and plans, naming this machine's files. Raises unless those have the same bytes."""
    assert manifest.inputs is not None
    if not all(plan.weights.files for plan in manifest.plans):
        raise UnusableSnapshotError("its load format does not tell whether the model changed")
    if strangers := where.moved.keys() - {pin.origin for pin in manifest.inputs}:
        raise UnusableSnapshotError(f"its command named {min(strangers)}")
    pins = [await _find(pin, where) for pin in manifest.inputs]
    places = {
        link.target: now.links[name].target
        for then, now in zip(manifest.inputs, pins, strict=True)
        for name, link in then.links.items()
    }
    # A commit's weights are known without a download, and the snapshot holds them.
    of_commits = {link.target for pin in pins if pin.commit for link in pin.links.values()}
    recorded = weight_files(manifest.inputs, manifest.plans)
    paths = {file: _place_of(file, places) for file in recorded}
    identities = await asyncio.to_thread(_identities, paths.values())
    expected = {
        path: manifest.contents.get(file, "")
        for file, path in paths.items()
        if identities.get(path) != recorded[file] and (path in identities or path not in of_commits)
    }
    if differing := await contents.differing(expected, notes):
        raise UnusableSnapshotError(f"{differing[0]} has changed since its capture")

    def with_files_here(plan: RankPlan) -> RankPlan:
        files = plan.weights.files.items()
        here = {paths[file]: identities.get(paths[file], identity) for file, identity in files}
        return replace(plan, weights=replace(plan.weights, files=here))

    return pins, list(map(with_files_here, manifest.plans))


async def digests_of_weights(pins: list[Pin], plans: list[RankPlan]) -> dict[str, str]:
    """For a capture: of those files that are still the ones that were loaded."""
    recorded = weight_files(pins, plans)
    digests = await contents.digests_of(recorded)
    changed = await asyncio.to_thread(changed_files, recorded)
    return {file: digest for file, digest in digests.items() if file not in changed}


async def _find(pin: Pin, where: Whereabouts) -> Pin:
    if pin.origin is None:
        if pin.input.hub:
            raise UnusableSnapshotError(f"nothing tells whether {pin.input.name} has changed")
        return pin
    if folder := where.moved.get(pin.origin):
        pin = replace(pin, input=replace(pin.input, name=folder.name), origin=folder.path)
    elif pin.commit and where.hub_environment is not None:
        try:
            origin = await hub.fetch(pin.input, where.hub_environment, also=pin.digests)
        except RecoverError as error:
            raise UnusableSnapshotError(str(error)) from error
        if origin.name != pin.commit:
            raise UnusableSnapshotError(
                f"{pin.input.name} has moved from the commit {pin.commit} to {origin.name}"
            )
        pin = replace(pin, origin=str(origin))
    return await asyncio.to_thread(_with_links_here, pin, where.own_folders)


def _with_links_here(pin: Pin, own_folders: Collection[Path]) -> Pin:
    """Raises if the small files or the listing differ. The links' bytes are yet to be compared."""
    assert pin.origin is not None
    here: dict[str, PinnedLink] = {}
    downloads = hub.weights_folder(pin) if pin.commit else None
    for folder in (Path(pin.origin), downloads):
        if pin.links and folder and folder.exists():
            here |= origins.survey(folder, own_folders).links
    found = replace(pin, links={name: here.get(name, link) for name, link in pin.links.items()})
    compared = replace(found, links={}) if pin.commit else found
    if changes := origins.changes(compared, own_folders):
        raise UnusableSnapshotError(f"{changes[0]} since its capture")
    return found


def _place_of(file: str, places: Mapping[str, str]) -> str:
    """A folder may be linked as a whole."""
    for linked in (Path(file), *Path(file).parents):
        if place := places.get(str(linked)):
            return str(place / Path(file).relative_to(linked))
    return file


def _identities(files: Collection[str]) -> dict[str, str]:
    return {file: files_identity([Path(file)]) for file in files if Path(file).exists()}
