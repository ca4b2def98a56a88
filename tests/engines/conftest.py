import pytest

from tests.support.engines import ENGINES


@pytest.fixture(scope="session", params=ENGINES)
def kind(request):
    return ENGINES[request.param]
