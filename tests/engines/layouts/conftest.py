import functools

import pytest

from harness.engines import Stock
from harness.layouts import Layout
from tests.engines.layouts.under_streams import streamed_texts


@pytest.fixture(scope="session")
def stock_run(tmp_path_factory):
    """A model, and what one rank of the stock engine says after each prompt."""

    @functools.cache
    def run(kind, has_experts):
        single = Layout(kind, "single", "", has_experts)
        directory = tmp_path_factory.mktemp("stock")
        model = single.write_model(directory / "model")
        options = {"model": model, "env": single.environment()}
        with Stock(kind, directory, *single.all_flags, **options) as stock:
            return model, streamed_texts(stock.wait_until_up(), {})

    return run
