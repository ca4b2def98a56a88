"""Caches in host memory and in a store, which need a GPU. It is the simulated one."""

import json

import psutil
import pytest

from harness.checkpoints import write_llama
from harness.engines import SGLANG, VLLM, Protected, gpu_environment
from harness.neighbours import with_neighbours
from llm_recover.system.units import GIB, MIB
from tests.engines import kept_kv
from tests.kv.sglang import test_on_a_gpu
from tests.simulated_gpu import SimulatedGpu

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPT = kept_kv.prompt_of(600)
POOL_BYTES = GIB
VLLM_FLAGS = (
    *("--max-model-len", "1024", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
    *("--enforce-eager", "--num-gpu-blocks-override", "700", *kept_kv.FLAGS["vllm"]),
)


def start(kind, directory, *flags, computes=False, **variables):
    write_llama(directory / "model")
    gpu = SimulatedGpu(directory / "gpu", 6 * GIB, computes=computes)
    env = with_neighbours(gpu_environment(kind.name, gpu, **variables))
    options = {"model": directory / "model", "env": env, "via": kind.supervisor}
    return Protected(kind, directory, *flags, **options)


def host_bytes(engine):
    return sum(psutil.Process(pid).memory_info().rss for pid in engine.pids)


def fail_over_and_see_the_pool_move(replica):
    shadow = replica.wait_for("parked")
    while_parked = host_bytes(shadow)
    assert host_bytes(replica.wait_for("serving")) > while_parked + POOL_BYTES / 2
    replica.kill_primary()
    recovery = replica.wait_for_recovery()
    assert (recovery.path, "connect" in recovery.phases) == ("shadow", True)
    assert host_bytes(shadow) > while_parked + POOL_BYTES - 128 * MIB
    return recovery


def found_outside_the_gpu(replica):
    replica.wait_until(lambda: replica.http.post("/reset_prefix_cache").json()["success"])
    return kept_kv.cached_tokens(replica, PROMPT)


VLLM_VARIABLES = {"VLLM_SERVER_DEV_MODE": 1, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}


def test_vllms_offloading(tmp_path):
    flags = *VLLM_FLAGS, "--kv-offloading-size", POOL_BYTES / GIB
    with start(VLLM, tmp_path, *flags, **VLLM_VARIABLES) as replica:
        replica.wait_for("serving")
        unbroken = replica.complete(PROMPT, return_token_ids=True)["token_ids"]
        assert fail_over_and_see_the_pool_move(replica).kept_tokens > 512
        assert replica.complete(PROMPT, return_token_ids=True)["token_ids"] == unbroken
        replica.wait_until(lambda: found_outside_the_gpu(replica) > 512)


def test_lmcache_inside_vllm(tmp_path):
    connector = {"kv_connector": "LMCacheConnectorV1Dynamic", "kv_role": "kv_both"}
    connector["kv_connector_module_path"] = "lmcache.integration.vllm.lmcache_connector_v1"
    store = tmp_path / "store"
    settings = {"LMCACHE_MAX_LOCAL_CPU_SIZE": POOL_BYTES / GIB, "LMCACHE_CHUNK_SIZE": 16}
    settings |= {"LMCACHE_REMOTE_URL": f"fs://host:0{store}", "PYTHONHASHSEED": 0}
    settings["FOR_OLDER_LMCACHE"] = 1
    flags = *VLLM_FLAGS, *VLLM.fault_flags, "--kv-transfer-config", json.dumps(connector)
    with start(VLLM, tmp_path, *flags, **VLLM_VARIABLES, **settings) as replica:
        replica.wait_for("parked")
        assert not list(store.rglob("*.data"))  # the canary has two chunks
        unbroken = replica.complete(PROMPT, return_token_ids=True)["token_ids"]
        replica.wait_until(lambda: len(list(store.rglob("*.data"))) >= len(PROMPT) // 16)
        assert not list(store.rglob("*pinned-*"))  # other replicas must find them
        replica.kill_primary()
        assert replica.wait_for_recovery().path == "shadow"
        assert found_outside_the_gpu(replica) > 512
        assert replica.complete(PROMPT, return_token_ids=True)["token_ids"] == unbroken


def test_sglangs_hierarchical_cache(tmp_path):
    store = tmp_path / "store"
    flags = *test_on_a_gpu.FLAGS, "--disable-decode-cuda-graph"
    flags += "--enable-hierarchical-cache", "--hicache-size", "1", "--hicache-io-backend", "direct"
    flags += "--hicache-mem-layout", "layer_first"
    flags += (
        "--hicache-storage-backend",
        "file",
        "--hicache-storage-prefetch-policy",
        "wait_complete",
    )
    settings = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": store}
    with start(SGLANG, tmp_path, *flags, computes=True, **settings) as replica:
        replica.wait_for("parked")
        assert not list(store.rglob("*.bin"))
        unbroken = kept_kv.stream(replica, PROMPT, 8)
        replica.wait_until(lambda: len(list(store.rglob("*.bin"))) >= len(PROMPT))
        fail_over_and_see_the_pool_move(replica)
        *said, usage = kept_kv.stream(replica, PROMPT, 8)
        assert usage["prompt_tokens_details"]["cached_tokens"] > 512  # from the store
        kept_kv.assert_same_stream((*said, unbroken[2]), unbroken)
