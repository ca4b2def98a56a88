"""Wherever a model keeps a tensor, and whatever loading sets, a reader ends up with the same."""

import enum
import functools
import logging
import threading
from collections import namedtuple
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from llm_recover.contract import control
from llm_recover.engine.rank.models import Models, undone_on_failure
from llm_recover.errors import RebuildError
from llm_recover.gms.client import Lease
from llm_recover.gms.protocol import Want
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import RecoverError, SharedWeights
from llm_recover.system import host_memory
from llm_recover.system.units import format_bytes
from tests.device.models import MIB, Fused, parameter, random_bytes, table_of

TABLES = {}


class Layout(enum.Enum):
    PLAIN = 1
    PACKED = 2


@dataclass(slots=True)
class Method:
    scales: object = None
    layout: Layout = Layout.PLAIN


class Quantised(nn.Module):
    """`process` does what engines do to a layer after they have loaded it."""

    lookup = None

    def __init__(self, device, seed, batch):
        super().__init__()
        self.weight = parameter(2 * MIB, seed, device)
        self.raw_scale = parameter(64, 1, device)
        self.register_buffer("mask", random_bytes(batch, 2).to(device))
        self.method, self.batch, self.shape = Method(), batch, [1]

    def process(self):
        def new(seed):
            return random_bytes(64, seed).to(self.weight.device)

        self.repacked = self.weight.clone()
        self.halves = (self.repacked[: MIB + 8], {"upper": self.repacked[MIB:]})
        self.workspace = torch.zeros(2 * MIB, dtype=torch.uint8, device=self.weight.device)
        self.method.scales, self.method.layout = [new(3), 0.25], Layout.PACKED
        self.same_method = self.method
        self.added = Method({"late": new(6)}, Layout.PACKED)
        self.shape += [2, torch.float8_e4m3fn]
        del self.raw_scale
        TABLES["rotary"], Quantised.lookup = new(4), new(5)


class Source:
    """An engine's side of `Models`."""

    def __init__(self, device, process=Quantised.process, seed=0, batch=8, shows_built=True):
        self.device, self.process, self.shows_built = device, process, shows_built
        self.build = functools.partial(Quantised, seed=seed, batch=batch)
        self.loads = 0

    def load(self, on_built):
        self.loads += 1
        model = self.build(self.device)
        if self.shows_built:
            on_built(model)
        self.process(model)
        return model

    def metadata(self, model):
        return {}

    def rebuild(self, reader, existing):
        model = self.build("meta")
        reader.require_built_alike(model)
        reader.attach(model, existing, keep_built=False)
        return model


def forget_globals():
    TABLES.clear()
    Quantised.lookup = None


@pytest.fixture
def sent():
    """To the supervisor."""
    return []


@pytest.fixture
def start(gms, device, sent):
    """One engine after another. Each gives a model for each source."""

    identity = {"reloads": 0}

    def engine(*sources, run_loader=False, succeeds=None):
        forget_globals()
        if succeeds:
            identity["reloads"] += 1
        shared = leases.enter_context(closing(SharedWeights(gms.socket, identity, device)))
        rank = SimpleNamespace(shared=shared, region=shared._region, device=shared._device)
        rank.commit, rank.gather = lambda commit: commit(), lambda value: [value]
        rank.lifeline = SimpleNamespace(send=sent.append, failures_reported=nullcontext)
        rank.lifeline.assignment = SimpleNamespace(is_candidate=bool(succeeds))
        rank.open_last_commands = lambda: WeightRegion(
            rank.region.backend, Lease(gms.socket, succeeds.key, Want.READ, 0)
        )
        models = Models(rank, run_loader, logging.getLogger(__name__))
        made = [models.next(source) for source in sources]
        models.finish()
        for model in made:
            model.key = shared.key
            model.slabs = list(shared._region.slabs.values())
        return made if sources[1:] else made[0]

    with ExitStack() as leases:
        yield engine
        forget_globals()


def is_shared(model, tensor):
    return any(0 <= tensor.data_ptr() - slab.address < slab.size for slab in model.slabs)


def holds(tensor, seed):
    return torch.equal(tensor.cpu(), random_bytes(len(tensor), seed))


def assert_processed(model, seed=0):
    assert holds(model.weight, seed)
    assert holds(model.repacked, seed)
    assert holds(model.method.scales[0], 3)
    assert holds(model.added.scales["late"], 6)
    assert model.added.layout == Layout.PACKED
    assert holds(TABLES["rotary"], 4)
    assert holds(Quantised.lookup, 5)
    lower, upper = model.halves[0], model.halves[1]["upper"]
    assert (lower.data_ptr(), upper.data_ptr() - MIB) == (model.repacked.data_ptr(),) * 2
    assert (model.method.scales[1], model.method.layout) == (0.25, Layout.PACKED)
    assert model.shape == [1, 2, torch.float8_e4m3fn]
    assert model.same_method is model.method
    assert not hasattr(model, "raw_scale")
    assert is_shared(model, model.weight)
    assert is_shared(model, model.repacked)
    for written in (model.workspace, model.mask, model.method.scales[0], TABLES["rotary"]):
        assert not is_shared(model, written)
        written.fill_(9)
        assert written.cpu().eq(9).all()


def test_a_rebuilt_reader_has_all_that_loading_left_and_opens_no_file(start, device):
    assert_processed(start(Source(device)))
    source = Source(device)
    assert_processed(start(source))
    assert source.loads == 0


@pytest.mark.parametrize("seed", [0, 7], ids=["equal", "other"])
def test_the_model_of_a_reload_shares_the_weights_that_are_equal(start, device, seed, caplog):
    caplog.set_level(logging.INFO)
    first = start(Source(device))
    successor = start(Source(device, seed=seed), succeeds=first)
    shared_bytes = 0 if seed else first.weight.nbytes + first.repacked.nbytes
    assert f"Sharing {format_bytes(shared_bytes)} of equal weights" in caplog.text
    assert_processed(successor, seed)
    assert_processed(start(Source(device)), seed)
    assert holds(first.weight, 0)


def test_a_slab_is_not_kept_for_the_few_weights_in_it_that_are_equal(start, device):
    def process(model):
        Quantised.process(model)
        model.norm = torch.nn.Parameter(torch.ones(64, device=device), requires_grad=False)

    first = start(Source(device, process=process))
    successor = start(Source(device, seed=7, process=process), succeeds=first)
    before, after = (sum(slab.size for slab in model.slabs) for model in (first, successor))
    assert after <= before + (2 * MIB if device == "cuda" else 0)
    assert successor.norm.cpu().eq(1).all()


def test_a_successors_tables_of_addresses_point_at_the_shared_weights(start, device):
    def process(model):
        model.late_table = table_of(device, model.weight)

    model = None
    for _ in range(2):
        peer = torch.zeros(8, device=device)
        model = start(
            source_of(functools.partial(Fused, peer=peer), device, process), succeeds=model
        )
        assert model.late_table.tolist() == [model.weight.data_ptr()]


def test_a_draft_model_is_shared_beside_its_target(start, device):
    for _ in range(2):
        target, draft = start(Source(device), Source(device, seed=7))
        assert holds(target.weight, 0)
        assert holds(draft.weight, 7)
        assert is_shared(draft, draft.weight)
    with pytest.raises(RecoverError, match=r"only 2 model\(s\) were published"):
        start(*[Source(device)] * 3)


ENGINE_CONFIG = SimpleNamespace()  # older than any model


class Settings:
    def __init__(self, batch):
        self.batch, self.padded, self.engine = batch, False, ENGINE_CONFIG


class Blocks(namedtuple("Blocks", "rows scales")):
    pass


Blocks.WHOLE = Blocks(-1, None)


class Kernel:
    """No constructor runs in a reader."""

    def __init__(self, layer):
        self.layer, self.settings, self.engine = layer, layer.settings, ENGINE_CONFIG
        self.scales = SimpleNamespace(weight=layer.weight, own=layer.weight[:64].clone())
        self.layout_class, self.launch = Layout, functools.partial(holds, layer.weight, seed=0)
        self.blocks = Blocks(128, layer.weight), Blocks.WHOLE
        self.describe = layer.extra_repr


class WithKernel(Quantised):
    def __init__(self, device, seed, batch, flag=1):
        super().__init__(device, seed, batch)
        self.settings, self.fallback = Settings(flag), Settings(flag + 1)

    def process(self):
        self.settings.padded = True
        self.kernel = Kernel(self)
        self.kernel.fallback, self.fallback = self.fallback, Settings(7)
        self.norm = nn.Sequential(nn.Identity())
        self.norm[0].kernel = self.kernel


def source_of(build, device, process, **options):
    source = Source(device, process, **options)
    source.build = build
    return source


def test_objects_that_loading_made_travel_and_refer_to_the_readers_own(start, device, caplog):
    for flag in (1, 3):
        build = functools.partial(WithKernel, seed=0, batch=8, flag=flag)
        source = source_of(build, device, WithKernel.process)
        model = start(source)
    kernel = model.kernel
    assert (source.loads, caplog.messages) == (0, [])
    assert (type(kernel), kernel.layer, kernel.layout_class) == (Kernel, model, Layout)
    assert kernel.settings is model.settings
    assert kernel.engine is ENGINE_CONFIG
    assert (model.settings.batch, model.settings.padded) == (3, True)
    assert (kernel.fallback.batch, model.fallback.batch) == (4, 7)
    assert kernel.scales.weight is model.weight
    assert holds(kernel.scales.own, 0)
    assert kernel.launch()
    assert kernel.blocks[0].rows == 128
    assert kernel.blocks[1] is Blocks.WHOLE
    assert kernel.describe == model.extra_repr
    assert [*model.modules()][-1].kernel is kernel


def test_a_rebuild_that_changes_what_loading_did_not_is_not_used(start, device, caplog):
    class Meddling(Source):
        def rebuild(self, reader, existing):
            model = self.build("meta")
            with reader.processing_again(model, existing):
                model.batch += 1
            reader.attach(model, existing, keep_built=True)
            return model

    caplog.set_level(logging.INFO)
    start(Source(device))
    assert start(Meddling(device)).batch == 8
    assert "rebuilding changed batch, and loading did not" in caplog.messages[-2]


@pytest.mark.parametrize("run_loader", [False, True], ids=["rebuilt", "loaded again"])
def test_no_address_of_the_writers_reaches_a_reader(start, device, run_loader):
    def process(model):
        model.late_table = table_of(device, model.weight)

    for _ in range(2):
        peer = torch.zeros(8, device=device)
        source = source_of(functools.partial(Fused, peer=peer), device, process)
        model = start(source, run_loader=run_loader)
        if run_loader:  # a plain number cannot follow a tensor out of host memory
            model.flags_address = model.flags.data_ptr()
        model.assert_points_at(peer)
        assert model.late_table.tolist() == [model.weight.data_ptr()]
    assert source.loads == run_loader


def process_into_an_address(model):
    Quantised.process(model)
    model.handle = model.workspace.data_ptr()


def process_into_a_lock(model):
    Quantised.process(model)
    model.lock = threading.Lock()


def process_into_a_closure(model):
    Quantised.process(model)
    packed = model.weight.clone()
    model.kernel = lambda: packed


@pytest.mark.parametrize(
    ("both", "reader", "reason"),
    [
        ({"shows_built": False}, {}, "does not show the model as built"),
        ({}, {"batch": 16}, "its mask is built differently"),
        ({"process": process_into_a_closure}, {}, "loading makes kernel a "),
        ({"process": process_into_a_lock}, {}, "loading makes lock a lock"),
        ({"process": process_into_an_address}, {}, "loading puts an address in handle"),
    ],
    ids=["an unusual loader", "other flags", "a closure", "a native object", "an address"],
)
def test_what_cannot_be_rebuilt_is_loaded_again_and_swapped(
    start, device, caplog, sent, both, reader, reason
):
    caplog.set_level(logging.INFO)
    start(Source(device, **both))
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    if both:
        assert len(warnings) == 1, warnings
        assert reason in warnings[0]
    else:
        assert warnings == []
    source = Source(device, **both, **reader)
    model = start(source)
    assert (source.loads, model.batch) == (1, reader.get("batch", 8))
    assert reason in caplog.messages[-2]
    assert isinstance(sent[-1], control.RunsLoader)
    assert_processed(model)
    assert not hasattr(model, "kernel") or is_shared(model, model.kernel())


def test_a_load_that_gives_other_bytes_is_refused(start, device):
    def change_one_byte(model):
        model.weight.data[-1:] = 255 - model.weight.data[-1:].cpu()
        Quantised.process(model)

    start(Source(device))
    with pytest.raises(RecoverError, match="gave weight other bytes than the published ones"):
        start(Source(device, change_one_byte), run_loader=True)


def test_a_loader_that_fails_after_a_rebuild_blames_the_rebuild(start, device):
    def refuse(model):
        raise ValueError("this layer is registered already")

    start(Source(device))
    with pytest.raises(RebuildError, match="mask is built differently"):
        start(Source(device, refuse, batch=16))


def test_a_load_that_the_host_has_no_room_for_is_foretold_and_not_begun(
    start, device, monkeypatch, caplog
):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: MIB)
    start(Source(device, shows_built=False))
    assert "so a shadow that loads it again cannot start" in caplog.messages[-1]
    source = Source(device)
    with pytest.raises(RecoverError, match=r"of host memory .* are free.*: its loader does not"):
        start(source)
    assert source.loads == 0


def test_a_failed_rebuild_leaves_an_engines_registries_as_they_were():
    layers, ropes = ["target"], {"target": 1}

    @undone_on_failure(layers, ropes)
    def build():
        layers.append("draft")
        ropes["draft"] = 2
        raise NotImplementedError

    with pytest.raises(NotImplementedError):
        build()
    assert (layers, ropes) == (["target"], {"target": 1})
