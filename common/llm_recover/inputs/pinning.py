"""Makes a pin of an input, or brings back one that a snapshot recorded."""

import asyncio
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from llm_recover.contract.pins import Input, Pin
from llm_recover.inputs import copies, hub, origins


async def pin(
    source: Input, folder: Path, environment: Mapping[str, str], own_folders: Collection[Path] = ()
) -> Pin:
    """Pin the input into the empty `folder`. A name is looked up on the disk, then on the hub."""
    if from_disk := await asyncio.to_thread(_pin_from_disk, source, folder, own_folders):
        return from_disk
    if not hub.may_hold(source):
        return Pin(source)
    origin = await hub.fetch(source, environment)
    begun = Pin(source, str(origin), str(folder / "hub" / source.name), commit=origin.name)
    return await asyncio.to_thread(take_files, begun)


def _pin_from_disk(source: Input, folder: Path, own_folders: Collection[Path]) -> Pin | None:
    # Not resolved: a link that is later moved to another model is a change of this input.
    origin = Path(os.path.abspath(os.path.expanduser(source.name)))  # noqa: PTH100, PTH111
    # Not Path.exists, which raises for a template that is given as text.
    if not (source.name and os.path.exists(origin)):  # noqa: PTH110
        return None
    if source.kind == "model" and not origin.is_dir():  # engines look beside such a file
        return Pin(source, str(origin), links=origins.survey(origin).links)
    path = folder / "disk" / origin.relative_to("/")
    return take_files(Pin(source, str(origin), str(path)), own_folders)


def take_files(begun: Pin, own_folders: Collection[Path] = ()) -> Pin:
    """Copy or link the origin's files that the pin does not have yet. It blocks."""
    assert begun.origin is not None
    assert begun.path is not None
    # Resolved once, so that a link that moves meanwhile cannot mix two models.
    origin = Path(begun.origin).resolve()
    path = Path(begun.path)
    is_adapter = begun.input.kind == "adapter"
    found = origins.survey_adapter(origin) if is_adapter else origins.survey(origin, own_folders)
    if is_adapter and not found.to_copy:
        return Pin(begun.input)
    if begun.commit and (downloads := hub.weights_folder(begun)) and downloads.is_dir():
        found.links |= origins.survey(downloads).links
    if origin.is_dir():
        path.mkdir(parents=True, exist_ok=True)
    new = [name for name in found.to_copy if name not in begun.digests]
    digests = {name: copies.copy(origin / name, path / name) for name in new}
    copies.link(found.links, path)
    return msgspec.structs.replace(
        begun, digests=begun.digests | digests, links=found.links | begun.links
    )


def restore(recorded: Pin) -> None:
    """Put the pin's files back in its folder, unless another replica has. It blocks."""
    assert recorded.origin is not None
    assert recorded.path is not None
    origin = Path(recorded.origin)
    path = Path(recorded.path)
    for name, digest in recorded.digests.items():
        if not (path / name).exists():
            copies.copy(origin / name, path / name, digest)
    copies.link(recorded.links, path)
