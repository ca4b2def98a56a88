"""The architectures that people serve on several GPUs, with the kernels' layouts of their cards."""

import pytest

from tests.matrix.cells import LARGE_ROWS, cell
from tests.matrix.comparison import assert_alike, load, shared_bytes
from tests.matrix.loader import Loader
from tests.simulated_gpu import B200, H100
from tests.support.checkpoints import checkpoint_sizes
from tests.support.engines import ENGINES

pytestmark = [pytest.mark.engine, pytest.mark.long]

CARDS = {"fp8": H100, "nvfp4": B200}


@pytest.fixture(scope="module")
def loader(request, tmp_path_factory):
    engine, card = request.param
    with Loader(engine, tmp_path_factory.mktemp(engine), card) as loader:
        yield loader


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        pytest.param((engine, card), name, id=f"{engine}-{name}", marks=cell(name, "structure"))
        for engine in ENGINES
        for card in CARDS.values()
        for name, row in LARGE_ROWS.items()
        if row.card is card
    ],
    indirect=["loader"],
)
def test_a_reader_is_rebuilt_with_the_writers_bytes_and_state(loader, name, tmp_path):
    row = LARGE_ROWS[name]
    row.write(tmp_path)
    flags = row.flags(loader.engine, tmp_path)
    writer, reader = load(loader, tmp_path, flags, "Published"), load(loader, tmp_path, flags)
    assert "load this model again" not in writer.log
    assert "Loading in host memory" not in reader.log
    assert_alike(reader, writer)
    # GLM's layer for drafts is not loaded.
    assert shared_bytes(reader) > 0.8 * sum(checkpoint_sizes(tmp_path))
