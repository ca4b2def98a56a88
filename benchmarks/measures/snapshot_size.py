"""A snapshot's stored size, and how it depends on the model. For the default model, on a CPU."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measures.setup import Setup
from harness.checkpoints import write_llama
from llm_recover.contract.archive_summary import Summary
from llm_recover.snapshot.store import Snapshot

# SmolLM2's depth with a tenth of its parameters, and room for a tenth of the KV bytes.
_TENTH = {"layers": 30, "hidden": 128, "intermediate": 450}
_TENTH_OF_KV = {
    "vllm": ("--kv-cache-memory-bytes", str((256 << 20) // 10), "--max-model-len", "512"),
    "sglang": ("--max-total-tokens", "864"),
}


@dataclass(frozen=True)
class ImageSizes:
    """Of the processes' images, in bytes. The weights are stored apart from them."""

    plain: int
    stored: int
    stored_with_small_model: int


def measure(setup: Setup, snapshot: Path) -> ImageSizes:
    directory = setup.new_directory("small")
    model = directory / "model"
    write_llama(model, **_TENTH)
    small = replace(setup, model=model, directory=directory)
    small = small.with_flags(*_TENTH_OF_KV[setup.kind.name])
    with small.protected(shadows=0, snapshots=True) as replica:
        small_images = _images_of(replica.wait_for_snapshot())
    images = _images_of(snapshot)
    return ImageSizes(images.size, images.stored_size, small_images.stored_size)


def _images_of(path: Path) -> Summary:
    with closing(Snapshot(path)) as snapshot:
        return snapshot.manifest.images.archive
