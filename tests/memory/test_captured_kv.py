"""A cache that an engine's constructors build, parked without knowing its layout."""

import random
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from llm_recover.engine.kv.pages import KvPages
from llm_recover.engine.rank.captured_kv import CapturedKv, spans_of_slots
from llm_recover.errors import OutOfMemoryError, RecoverError
from llm_recover.memory.host import HostBackend
from llm_recover.system.units import MIB

pytestmark = pytest.mark.slow  # watching torch's calls imports its compiler

CPU = torch.device("cpu")
SLOTS = 1 << 14


def build(kv, slots):
    with kv.building():
        with kv.allocating():
            keys_and_values = torch.zeros(2, slots, 512)
            scores = torch.empty(slots, 512)
            positions = torch.full((slots * 128,), -1)
        scores[-1] = -torch.inf
        resident = torch.zeros(slots)
    return keys_and_values, scores, positions, resident


def shapes_for(slots):
    with closing(CapturedKv(CPU)) as kv:
        build(kv, slots)
    return kv.shapes


def back(kv, shapes):
    """With pages of this process's own."""
    lifeline = SimpleNamespace(place=0, assignment=SimpleNamespace(keep_kv=False))
    kv.map(KvPages(lifeline, kv.spans(shapes)))
    kv.initialise()


@pytest.fixture
def kv():
    with closing(CapturedKv(CPU)) as kv:
        yield kv


def test_the_spans_hold_exactly_the_first_slots_and_the_last():
    generator = random.Random(0)
    for _ in range(200):
        shape = [generator.randint(2, 5) for _ in range(generator.randint(1, 4))]
        axis = generator.randrange(len(shape))
        slots = generator.randint(0, shape[axis])
        wanted = torch.zeros(shape, dtype=torch.int16)
        wanted.narrow(axis, 0, slots).fill_(-1)
        wanted.select(axis, -1).fill_(-1)
        smaller = torch.Size([*shape[:axis], slots, *shape[axis + 1 :]])
        covered = {byte for span in spans_of_slots(wanted, smaller) for byte in span}
        assert covered == set(wanted.flatten().view(torch.uint8).nonzero().flatten().tolist())


def test_the_warm_up_slots_keep_their_values_whatever_is_written_beyond_them(kv):
    cache, *_ = build(kv, SLOTS)
    kv.back_warm_up_pages(shapes_for(16))
    cache[:, :16] = torch.arange(32.0).view(2, 16, 1)
    cache[:, 16:] = 99
    assert cache[:, :16, 0].flatten().tolist() == list(range(32))


def test_the_warm_up_pages_take_little_of_a_large_cache(kv):
    build(kv, 64 * SLOTS)
    kv.back_warm_up_pages(shapes_for(16))
    assert kv.physical_bytes < kv.nbytes / 50


def test_new_pages_get_what_the_constructors_wrote_and_nothing_later(kv):
    cache, scores, positions, resident = build(kv, SLOTS)
    kv.back_warm_up_pages(shapes_for(16))
    for tensor in (cache, scores, positions, resident):
        tensor.fill_(7)
    kv.park()
    assert kv.physical_bytes == 0
    assert resident.eq(7).all()
    back(kv, kv.shapes)
    assert kv.physical_bytes == kv.nbytes
    assert not cache.any()
    assert not scores[:-1].any()
    assert scores[-1].isneginf().all()
    assert positions.eq(-1).all()


def test_kept_tensors_are_left_alone_and_the_others_are_as_new(kv):
    cache, scores, positions, _ = build(kv, SLOTS)
    back(kv, kv.shapes)
    for tensor in (cache, scores, positions):
        tensor.fill_(7)
    kv.initialise(kept={scores.data_ptr()})
    assert scores.eq(7).all()
    assert not cache.any()
    assert positions.eq(-1).all()


def test_neighbours_of_one_shape_are_stacked_without_a_copy(kv):
    with kv.building(), kv.allocating():
        layers = [torch.zeros(SLOTS, width, dtype=torch.uint8) for width in (96, 96, 96, 96, 512)]
    back(kv, kv.shapes)
    chosen = [layers[0], layers[1], layers[3], layers[4]]
    stacks = kv.stack(chosen)
    for number, layer in enumerate(layers):
        layer.fill_(number)
    assert [len(stack) for stack in stacks] == [2, 1, 1]
    stacked = [layer for stack in stacks for layer in stack]
    assert all(map(torch.equal, stacked, chosen))


BEYOND = """
from tests.memory.test_captured_kv import *
kv = CapturedKv(CPU)
cache, *_ = build(kv, SLOTS)
back(kv, shapes_for(SLOTS // 2))
cache[:, : SLOTS // 2] = 1
print(int(cache[:, :, 0].sum()), flush=True)
cache[0, 3 * SLOTS // 4] = 1
"""


def test_a_shrunken_cache_can_be_read_whole_but_a_write_beyond_its_slots_faults():
    result = subprocess.run([sys.executable, "-c", BEYOND], capture_output=True, text=True)
    assert result.stdout.strip() == str(SLOTS), result.stderr
    assert result.returncode == -signal.SIGSEGV, result.stderr


def test_backing_is_all_or_nothing(kv, monkeypatch):
    create = HostBackend.create

    def scarce(backend, size):
        if size == 32 * MIB:  # the second tensor's
            raise OutOfMemoryError("no room")
        return create(backend, size)

    monkeypatch.setattr(HostBackend, "create", scarce)
    build(kv, SLOTS)
    with pytest.raises(OutOfMemoryError):
        back(kv, kv.shapes)
    assert kv.physical_bytes == 0


def test_a_cache_that_is_built_differently_at_another_size_is_refused(kv):
    build(kv, SLOTS)
    with pytest.raises(RecoverError, match="3 tensors, but 2"):
        kv.back_warm_up_pages(kv.shapes[1:])
    with pytest.raises(RecoverError, match="layout depends on its size"):
        kv.back_warm_up_pages([torch.Size([1])] * 3)
