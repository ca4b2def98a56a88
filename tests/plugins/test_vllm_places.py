"""Where a vLLM worker says that it is."""

from types import SimpleNamespace

import pytest

from llm_recover.contract.roles import Place

pytestmark = pytest.mark.slow  # importing vLLM is


def test_places_are_unique_and_sort_as_the_world_ranks_do():
    from vllm_recover.rank.worker import place_of

    places = []
    for dp in range(2):
        parallel = SimpleNamespace(
            data_parallel_index=dp, tensor_parallel_size=2, prefill_context_parallel_size=2
        )
        places += [place_of(rank, parallel) for rank in range(12)]  # three pipeline stages
    assert places == sorted(set(places))
    assert places[12 + 5] == Place(dp=1, pp=1, tp=1)
