"""The architectures that people serve on several GPUs, with the kernels' layouts of their cards.

Neither stock engine starts with them on the simulated GPU, so this takes the loader and the cache.
"""

import pytest

from harness.checkpoints import checkpoint_sizes
from harness.engines import ENGINES
from tests.matrix.cells import LARGE_ROWS, cell
from tests.matrix.comparison import assert_alike, load, shared_bytes
from tests.matrix.loaders.loader import Loader
from tests.simulated_gpu import B200, H100

pytestmark = pytest.mark.engine

SHORT = "vllm", "qwen3_next_nvfp4"


def marks(engine, name):
    cells = [cell(name, "structure"), cell(name, "cache")]
    return cells if (engine, name) == SHORT else [*cells, pytest.mark.long]


@pytest.fixture(scope="module")
def loader(request, tmp_path_factory):
    engine, card = request.param
    with Loader(engine, tmp_path_factory.mktemp(engine), card) as loader:
        yield loader


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        pytest.param((engine, card), name, id=f"{engine}-{name}", marks=marks(engine, name))
        for engine in ENGINES
        for card in (H100, B200)
        for name, row in LARGE_ROWS.items()
        if row.card is card
    ],
    indirect=["loader"],
)
def test_a_reader_is_rebuilt_as_the_writer_and_its_cache_parks(loader, name, tmp_path):
    row = LARGE_ROWS[name]
    row.write(tmp_path)
    flags = row.flags(loader.engine, tmp_path)
    writer = load(loader, tmp_path, flags, "Published")
    reader = load(loader, tmp_path, flags, cache=True)
    assert "load this model again" not in writer.log
    assert "Loading in host memory" not in reader.log
    assert_alike(reader, writer)
    # GLM's layer for drafts is not loaded.
    assert shared_bytes(reader) > 0.8 * sum(checkpoint_sizes(tmp_path))
    assert reader.cache["given_back"] > 0
    assert reader.cache["taken"] >= reader.cache["planned"] > 0
