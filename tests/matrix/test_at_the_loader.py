"""Each engine's real CUDA loader on the simulated GPU: a reader's models are the writer's."""

import pytest

from harness.checkpoints import checkpoint_sizes, write_llama
from harness.engines import ENGINES
from llm_recover.system.units import MIB
from tests.matrix.cells import ROWS, cell
from tests.matrix.checkpoints import KV_SCALES
from tests.matrix.comparison import assert_alike, load, shared_bytes
from tests.matrix.loaders.loader import Loader

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module", params=ENGINES)
def loader(request, tmp_path_factory):
    with Loader(request.param, tmp_path_factory.mktemp(request.param)) as loader:
        yield loader


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    def written(name):
        if not (directory := base / name).exists():
            ROWS[name].write(directory)
        return directory

    base = tmp_path_factory.mktemp("checkpoints")
    return written


@pytest.mark.parametrize("name", [pytest.param(n, marks=cell(n, "structure")) for n in ROWS])
def test_a_reader_has_the_writers_bytes_aliases_access_and_state(loader, checkpoint, name):
    model = checkpoint(name)
    flags = ROWS[name].flags(loader.engine, model)
    writer, reader = load(loader, model, flags, "Published"), load(loader, model, flags)
    assert_alike(reader, writer)
    assert shared_bytes(reader) > 0.4 * sum(checkpoint_sizes(model))  # some are stored in float32
    assert "Loading in host memory" not in reader.log
    if name == "fp8-kv":
        assert {repr(scale) for scale in KV_SCALES.values()} <= set(reader.values.values())
    if name == "draft":
        assert shared_bytes(reader, "1.model.layers") > 0
    if name == "vision":
        assert shared_bytes(reader, "0.vision_tower") > 0
    if name == "mla":  # the richest post-processing, by the other way
        assert_alike(load(loader, model, flags, run_loader=True), writer)


def test_running_the_loader_again_takes_no_more_of_the_device(loader, tmp_path, record_property):
    size = write_llama(tmp_path, layers=8, hidden=512, intermediate=8192)
    load(loader, tmp_path, verb="Published")
    rebuilt, swapped = load(loader, tmp_path), load(loader, tmp_path, run_loader=True)
    assert "Loading in host memory" in swapped.log
    more = swapped.device_bytes - rebuilt.device_bytes
    record_property(
        "figure",
        f"{loader.engine}: loading {size / MIB:.0f} MiB again peaks {more / MIB:.0f} MiB "
        "above a rebuild",
    )
    assert more < size / 10
