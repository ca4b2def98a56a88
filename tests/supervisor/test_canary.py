"""The canary's tolerance under noise, and which exceptions count against a rebuild."""

import math
import random

import msgspec
import pytest

from llm_recover.contract.canary import SCORINGS, Canary, summarise
from llm_recover.engine.blame import fits_rebuild
from llm_recover.errors import GmsError, OutOfMemoryError, RebuildError, RecoverError


def score(chance, error=0.0):
    """With twice the noise that the dtype allows, and now and then another expert."""
    logprobs = [chance.gauss(-8, 0.2) + (chance.random() < 0.005) for _ in range(34)]
    return Canary("bfloat16", [logprobs[0] + error, *logprobs[1:]])


@pytest.mark.parametrize(("error", "parks"), [(0, True), (6, False)])
def test_noise_is_forgiven_and_an_error_beyond_it_is_not(error, parks):
    for seed in range(50):
        chance = random.Random(seed)
        reference = summarise([score(chance) for _ in range(SCORINGS)])
        shadow = summarise([score(chance, error) for _ in range(SCORINGS)])
        assert (shadow.mismatch(reference) is None) == parks, seed


def test_a_shadows_own_spread_excuses_nothing():
    assert Canary("float32", [-1.1], spread=5).mismatch(Canary("float32", [-1.0]))


def test_one_run_that_is_not_finite_fails_them_all():
    runs = [Canary("float32", [value]) for value in (-1, -1, -1, -1, math.nan)]
    assert "not finite" in summarise(runs).mismatch(runs[0])


def test_a_stored_canary_without_a_spread_has_its_dtypes_tolerance():
    stored = msgspec.json.decode('{"dtype": "float16", "logprobs": [-1.0]}', type=Canary)
    assert stored.tolerance == 0.05


@pytest.mark.parametrize(
    ("error", "fits"),
    [
        (RebuildError("another rank could not rebuild the model"), True),
        (AttributeError("'FusedMoE' object has no attribute 'kernel'"), True),
        (RuntimeError("Tensor on device meta is not on the expected device cuda:0!"), True),
        (RuntimeError("found at least two devices, meta and cuda:0!"), True),
        (RuntimeError("found at least two devices, cuda:0 and meta!"), True),
        (RuntimeError("Tensor.item() cannot be called on meta tensors"), True),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), False),
        (RuntimeError("Connection closed by peer"), False),
        (ValueError("meta-llama/Llama-3.1-8B has no such file"), False),
        (OutOfMemoryError("cuMemCreate failed"), False),
        (GmsError("GMS no longer holds the weights"), False),
        (RecoverError("attaching takes 9 GiB of host memory"), False),
        (MemoryError(), False),
    ],
)
def test_what_a_wrong_rebuild_can_explain(error, fits):
    assert fits_rebuild(error) == fits
