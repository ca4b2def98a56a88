"""Both real engines take another command under load."""

import random
import re
import time

import pytest

from harness import reloads
from harness.checkpoints import write_llama
from harness.engines import ENGINES, VLLM, Protected, cpu_environment
from harness.servers import ROOT, kill_engine
from tests.support.metrics import total

pytestmark = pytest.mark.engine

TOKENS = 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_llama(directory := tmp_path_factory.mktemp("model"), context=4096)
    return directory


def start(kind, directory, model, **options):
    flags = *kind.cpu_flags, kind.batch_flag, reloads.STREAMS
    via = kind.supervisor
    return Protected(
        kind, directory, *flags, model=model, env=cpu_environment(), via=via, **options
    )


@pytest.fixture(scope="module", params=ENGINES)
def kind(request):
    return ENGINES[request.param]


@pytest.fixture(scope="module")
def replica(kind, model, tmp_path_factory):
    with start(kind, tmp_path_factory.mktemp(kind.name), model) as replica:
        replica.wait_for("parked")
        replica.texts = reloads.unbroken_texts(replica, TOKENS)
        yield replica


def assert_whole(by_client, texts):
    for answers, text in zip(by_client, texts, strict=True):
        assert set(reloads.texts_of(answers)) == {text}


def reload_and_watch_weights(replica, background, *command):
    reloading = background(replica.reload, "--", *command, timeout=600)
    sizes = set()
    while not reloading.done():
        sizes.add(reloads.weight_pages(replica))
        time.sleep(0.25)
    assert reloading.result().returncode == 0, reloading.result().stderr + replica.log[-6000:]
    return sizes


def test_a_new_key_name_and_context_under_sixteen_streams(kind, replica, background):
    weights = replica.status().gms.committed_bytes
    replica.complete(list(range(1000, 1300)), 1)  # no stream is long enough to fill a block of vLLM
    counted = total(replica, f"{kind.name}:generation_tokens_total")
    new = "--api-key", "new", "--served-model-name", "renamed", kind.context_flag, 2048
    sizes, by_client = reloads.under_streams(
        replica,
        TOKENS,
        lambda: reload_and_watch_weights(replica, background, *replica.command, *new),
    )
    assert_whole(reloads.without_refusals(by_client), replica.texts)
    assert sizes == {weights}
    assert "handing the requests over" in replica.log
    assert "Sharing" not in replica.log  # so no loader has run
    assert total(replica, "llm_recover_requests_resumed_total") > reloads.STREAMS / 2
    assert total(replica, f"{kind.name}:generation_tokens_total") > counted > 0
    assert replica.wait_for_recovery().kept_tokens
    assert "401" in reloads.ask(replica, 0, 1).error
    replica.http.headers["Authorization"] = "Bearer new"
    assert (
        replica.complete(list(range(1000, 2100)), 1, model="renamed")["finish_reason"] == "length"
    )

    replica.wait_for("parked")
    replica.kill_primary()
    assert reloads.unbroken_texts(replica, TOKENS, key="new", name="renamed") == replica.texts
    replica.command = [*replica.command, *new]


def test_a_bad_flag_leaves_the_replica_as_it_was(replica):
    primary = replica.wait_for("serving").id
    result = replica.reload("--", *replica.command, "--no-such-flag")
    assert result.returncode == 1
    assert "unrecognized arguments: --no-such-flag" in result.stderr
    replica.wait_for("parked")
    assert replica.wait_for("serving").id == primary


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_kills_at_seeded_moments_leave_a_serving_and_protected_replica(
    kind, model, tmp_path, background
):
    chance = random.Random(3)
    with start(kind, tmp_path, model) as replica:
        shadow = replica.wait_for("parked")
        texts = reloads.unbroken_texts(replica, 16)
        for victim_state in ["starting", "serving"] * 2:
            replica.wait_for("parked")
            reloading = background(replica.reload)
            replica.wait_for("starting")
            time.sleep(chance.uniform(0, 1.1 * shadow.start_seconds))
            asking = background(reloads.unbroken_texts, replica, 16)
            for engine in replica.engines(victim_state)[:1]:
                kill_engine(engine)
            assert reloading.result().returncode in (0, 1)
            assert asking.result() == texts
        replica.expects_alerts = True  # a killed shadow's successor may have been put off
        replica.wait_for("parked")
        replica.kill_primary()
        assert reloads.unbroken_texts(replica, 16) == texts


@pytest.mark.long
def test_another_checkpoint_serves_as_if_the_replica_had_started_with_it(kind, model, tmp_path):
    write_llama(other := tmp_path / "other", seed=1, layers=3)
    with start(kind, tmp_path / "fresh", other) as fresh:
        expected = reloads.unbroken_texts(fresh.wait_until_up(), 32)
        weights = fresh.status().gms.committed_bytes
    with start(kind, tmp_path / "reloaded", model) as replica:
        replica.wait_for("parked")
        before = reloads.unbroken_texts(replica, 32)
        command = [other if word == model else word for word in replica.command]
        result, by_client = reloads.under_streams(
            replica, 32, lambda: replica.reload("--", *command)
        )
        assert result.returncode == 0, result.stderr
        for answers, old, new in zip(by_client, before, expected, strict=True):
            assert set(reloads.texts_of(answers)) <= {old, new}
        replica.wait_for("parked")
        replica.kill_primary()
        assert reloads.unbroken_texts(replica, 32) == expected != before
        assert reloads.weight_pages(replica) == pytest.approx(weights, abs=4 << 20)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_from_one_release_of_vllm_to_the_next_and_back(model, tmp_path, background):
    venvs = {"0.35": ROOT / ".venv-vllm-previous", "0.36": ROOT / ".venv-vllm"}
    with start(VLLM, tmp_path, model, venv=venvs["0.35"]) as replica:
        replica.wait_for("parked")
        texts = reloads.unbroken_texts(replica, 32)
        weights = replica.status().gms.committed_bytes
        for release in ("0.36", "0.35"):
            command = [venvs[release] / "bin" / "vllm", *replica.command[1:]]
            sizes, by_client = reloads.under_streams(
                replica, 32, lambda c=command: reload_and_watch_weights(replica, background, *c)
            )
            assert_whole(by_client, texts)
            assert max(sizes) <= weights + (4 << 20)  # the private tensors' first contents
            assert replica.http.get("/version").json()["version"].startswith(release)
            replica.wait_for("parked")
            assert replica.status().versions.engine.startswith(f"vllm {release}")
        assert len(re.findall("Sharing .* of equal weights", replica.log)) == 2
        replica.kill_primary()
        assert reloads.unbroken_texts(replica, 32) == texts


@pytest.mark.long_on("vllm")
def test_switched_off_it_is_stock_and_answers_the_probes(kind, model, tmp_path):
    flags = *kind.cpu_flags, *kind.switch, "--recover-shadows", 2
    env = cpu_environment(LLM_RECOVER=0, **kind.forking)
    with Protected(kind, tmp_path, *flags, model=model, env=env, via=kind.supervisor) as server:
        assert server.wait_until_up().complete("Hello", 2)["text"]
        del server.http.headers["Authorization"]
        assert [server.http.get(path).status_code for path in ("/recover/live", "/health")] == [
            200
        ] * 2
        assert not server.run_dir.exists()
        assert reloads.weight_pages(server) == 0
