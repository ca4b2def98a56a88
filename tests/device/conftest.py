import os

import pytest

from llm_recover.errors import DeviceError
from llm_recover.memory import open_backend
from llm_recover.memory.host import HOST


@pytest.fixture(scope="session")
def gpu_name():
    try:
        from llm_recover.memory.cuda import visible_gpus

        return visible_gpus()[0]
    except (DeviceError, IndexError) as error:
        if "REQUIRE_GPU" in os.environ:
            raise
        pytest.skip(f"there is no usable GPU: {str(error).splitlines()[0]}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu_name")
    return request.param


@pytest.fixture
def backend(device, request):
    return open_backend(HOST if device == "cpu" else request.getfixturevalue("gpu_name"))
