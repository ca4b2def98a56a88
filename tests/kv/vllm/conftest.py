import pytest


@pytest.fixture
def lender():
    from harness.vllm_scheduler import Lender

    return Lender()
