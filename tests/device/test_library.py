"""The public library, with real torch."""

import signal
import sys
from contextlib import closing

import pytest
import torch
import transformers
from torch import nn

from harness.servers import ROOT, environment, run
from llm_recover.pytorch import ParkableBuffer, RecoverError, SharedWeights
from tests.device import models
from tests.device.models import MIB, Awkward, Fused


def in_process(function, *arguments, **variables):
    return run(
        sys.executable, "-m", models.__name__, function, *arguments, env=environment(**variables)
    )


def assert_same_tensors(model, expected):
    names = ["large", "embedding", "transposed", "scale", "empty", "workspace", "threaded"]
    for name in [*names, "on_host"]:
        assert torch.equal(getattr(model, name).cpu(), getattr(expected, name)), name
    assert model.head.weight is model.embedding
    assert model.transposed.data_ptr() == model.embedding.data_ptr() + 8 * 64
    assert model.on_host.device.type == "cpu"


@pytest.mark.slow
def test_weights_survive_their_writer_and_a_stray_write_faults_only_its_author(gms, device):
    expandable = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    writer = in_process("publish_and_die", gms.socket, device, **expandable)
    assert writer.returncode == -signal.SIGKILL, writer.stderr
    with closing(SharedWeights(gms.socket, {"model": "awkward"}, device)) as weights:
        assert (weights.is_writer, weights.metadata) == (False, {"note": "from the writer"})
        model = Awkward("meta")
        weights.attach(model)
        stray = in_process("write_to_weights", gms.socket, device)
        assert stray.stdout == "attached\n", stray.stderr
        assert stray.returncode == -signal.SIGSEGV or "illegal memory access" in stray.stderr
        assert_same_tensors(model, Awkward("cpu"))


def test_what_engines_write_stays_private_and_writable_in_writer_and_reader(gms, device):
    with closing(SharedWeights(gms.socket, {}, device)) as writer:
        with writer.loading():
            written = Awkward(device)
            unreachable = torch.zeros(100, device=device)  # as a cuBLAS workspace is
            unseen_view = written.embedding.data[100:]
        writer.publish(written)
        assert_same_tensors(written, Awkward("cpu"))
        assert unseen_view.data_ptr() == written.embedding.data_ptr() + 100
        for tensor in (written.scale.data, written.workspace, unreachable):
            tensor.fill_(3)
            assert tensor.cpu().eq(3).all()
        with closing(SharedWeights(gms.socket, {}, device)) as reader:
            read = Awkward("meta")
            reader.attach(read)
            assert_same_tensors(read, Awkward("cpu"))
            read.scale.data.fill_(4)
            assert (read.scale.item(), written.scale.item()) == (4, 3)


def test_tables_of_addresses_are_right_in_the_writer_and_in_a_reader(gms, device):
    writers_peer, readers_peer = (torch.zeros(8, device=device) for _ in range(2))
    with closing(SharedWeights(gms.socket, {}, device)) as writer:
        with writer.loading():
            written = Fused(device, writers_peer)
            written.flags.fill_(5)
        writer.publish(written)
        written.assert_points_at(writers_peer)
        with closing(SharedWeights(gms.socket, {}, device)) as reader:
            read = Fused("meta", readers_peer)
            reader.attach(read)
            read.assert_points_at(readers_peer)
            assert read.flags.cpu().eq(5).all()
            assert "own_table" not in reader.tensors()
            with pytest.raises(RecoverError, match="own_table holds addresses"):
                reader.attach(Fused("meta", torch.empty(8, device="meta")))


def test_numbers_that_are_large_are_not_taken_for_addresses(gms, device):
    numbers = [1 << 33, 12_000_000_000, (1 << 62) + 3, -5]
    with closing(SharedWeights(gms.socket, {}, device)) as weights:
        with weights.loading():
            model = nn.Module()
            model.multipliers = torch.tensor(numbers).to(device)
        weights.publish(model)
        assert weights.tensors()["multipliers"][1].tolist() == numbers


def test_little_more_than_the_weights_is_committed(gms, device):
    with closing(SharedWeights(gms.socket, {}, device)) as weights:
        with weights.loading():
            model = models.load_wastefully(6, device)
        weights.publish(model)
        assert gms.sets()[0].size == weights.nbytes
        assert weights.nbytes <= 1.05 * sum(p.nbytes for p in model.parameters()) + 2 * MIB
        assert torch.equal(model.w5_2[:64].cpu(), models.random_bytes(64, 52))


def test_a_model_that_does_not_match_or_cannot_be_shared_is_named(gms, device):
    with closing(SharedWeights(gms.socket, {}, device)) as weights:
        model = nn.Module()
        model.sparse = torch.eye(2).to_sparse()
        with pytest.raises(RecoverError, match="sparse cannot be shared"):
            weights.publish(model)
        weights.publish(Awkward(device))
        other = Awkward("meta")
        other.head.extras = [torch.empty(1, device="meta")]
        with pytest.raises(RecoverError, match=r"no data for head\.extras"):
            weights.attach(other)
        with pytest.raises(RecoverError, match="already published"):
            weights.publish(other)


def test_a_buffer_keeps_its_views_across_parking(device):
    with closing(ParkableBuffer(5 * MIB, device)) as buffer:
        view = buffer.tensor[-8:].view(torch.float32)
        for _ in range(2):
            buffer.back()
            assert view.tolist() == [0, 0]
            view.fill_(2)
            assert view.tolist() == [2, 2]
            buffer.park()
            assert buffer.backed_bytes == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu_name")
def test_a_graph_captured_before_parking_replays_after_promotion(gms):
    with (
        closing(SharedWeights(gms.socket, {}, "cuda")) as weights,
        closing(ParkableBuffer(8 * MIB, "cuda")) as cache,
    ):
        with weights.loading():
            model = Awkward("cuda")
        weights.publish(model)
        cache.back([range(4096)])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            cache.tensor[:4096].copy_(model.embedding)
        cache.park()
        cache.back()
        assert not cache.tensor[:4096].cpu().any()
        graph.replay()
        assert torch.equal(cache.tensor[:4096].cpu(), models.random_bytes(4096, 2))


@pytest.mark.kernels
def test_a_transformer_computes_the_same_from_shared_weights(gms, device):
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    tokens = torch.arange(16)[None].to(device)
    with closing(SharedWeights(gms.socket, {}, device)) as writer, torch.no_grad():
        with writer.loading():
            torch.manual_seed(0)
            first = transformers.LlamaForCausalLM(config).to(device).eval()
        expected = first(tokens).logits
        writer.publish(first)
        with closing(SharedWeights(gms.socket, {}, device)) as reader:
            with torch.device("meta"):
                second = transformers.LlamaForCausalLM(config).eval()
            reader.attach(second)
            for model in (first, second):
                torch.testing.assert_close(model(tokens).logits, expected)


@pytest.mark.slow
def test_the_example_loads_once_and_then_attaches(gms, device):
    example = [sys.executable, ROOT / "examples" / "shared_weights.py", gms.socket, device]
    first, second = run(*example), run(*example)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert first.stdout.startswith("published")
    assert second.stdout == first.stdout.replace("published", "attached")
