"""The real engines over two hosts, each a network namespace with its own GMS and folders."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.checkpoints import write_adapter
from harness.engines import Protected, Stock
from harness.ray_cluster import Node, ray_cluster
from harness.servers import Server, free_port, is_alive, run
from harness.spread import SPREADS, spread_named, spread_replica, two_hosts
from llm_recover.supervisor.hosts import trust
from tests.engines import kept_kv
from tests.engines.answers import answers, assert_answers_like
from tests.engines.layouts.under_streams import (
    PROMPTS,
    ask_rank,
    cases,
    kill_under_streams,
    streamed_texts,
)

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("namespaces"), pytest.mark.timeout(1800)]

SHORT = "vllm-tensor", "sglang-tensor"


def start(spread, model, directory, *flags, **keywords):
    return spread_replica(
        spread, model, directory, *kept_kv.FLAGS[spread.kind.name], *flags, **keywords
    )


def kill_a_followers_worker(leader, follower, spread, texts):
    recovery = kill_under_streams(leader, spread, spread.kind.worker_title, texts, follower)
    assert recovery.reason.startswith(f"on {leader.status().hosts[1].name}, ")


@pytest.mark.parametrize("spread", cases(map(spread_named, SHORT), SHORT))
def test_the_death_of_a_worker_on_the_second_host(spread, stock_run, tmp_path):
    model, texts = stock_run(spread.kind, spread.has_experts)
    with start(spread, model, tmp_path) as (_, leader, follower):
        kill_a_followers_worker(leader, follower, spread, texts)
        assert [host.gms.committed_bytes > 0 for host in follower.status().hosts] == [True, True]
        if spread.kind.name == "sglang":  # which has a port on every node
            assert follower.http.get("/health").status_code == 200
            assert "sglang:" in follower.http.get("/metrics").text


@pytest.mark.parametrize("spread", cases(each for each in SPREADS if not each.every_api))
def test_a_new_shadow_parks_and_it_works_again(spread, stock_run, tmp_path):
    model, texts = stock_run(spread.kind, spread.has_experts)
    with start(spread, model, tmp_path, *spread.kind.switch, via=()) as (_, leader, follower):
        for _ in range(2):
            kill_a_followers_worker(leader, follower, spread, texts)


@pytest.mark.parametrize("spread", cases(each for each in SPREADS if each.every_api))
def test_the_streams_of_every_hosts_api_server_resume(spread, stock_run, tmp_path):
    model, texts = stock_run(spread.kind, spread.has_experts)
    with start(spread, model, tmp_path) as (_, leader, follower):
        for number, (asked, struck) in enumerate([(leader, follower), (follower, leader)], 1):
            leader.wait_for("parked")
            victim = spread.kind.workers(struck.wait_for("serving").pids)[-1]
            with ThreadPoolExecutor(1) as pool:
                beside = pool.submit(streamed_texts, struck, {})
                assert streamed_texts(asked, {}, lambda pid=victim: os.kill(pid, 9)) == texts
            assert beside.result() == texts
            recovery = leader.wait_for_recovery(number)
            assert (recovery.path, recovery.why_none_kept) == ("shadow", None)


@pytest.mark.parametrize("spread", cases(map(spread_named, ["vllm-internal-dp", "sglang-tensor"])))
def test_a_hang_on_the_second_host_and_then_a_cut_link(spread, stock_run, tmp_path):
    model, texts = stock_run(spread.kind, spread.has_experts)
    with start(spread, model, tmp_path, LLM_RECOVER_HANG_TIMEOUT=15) as (network, leader, follower):
        leader.wait_for("parked")
        os.kill(spread.kind.workers(follower.wait_for("serving").pids)[0], signal.SIGRTMIN)
        answer = ask_rank(leader, spread, spread.copies - 1, PROMPTS[0], 4)
        assert answer.json()["usage"]["completion_tokens"] == 4
        assert (leader.wait_for_recovery().cause, leader.wait_for_recovery().path) == (
            "hang",
            "shadow",
        )

        with ThreadPoolExecutor(1) as pool:
            streams = pool.submit(streamed_texts, leader, {}, lambda: network.cut(1))
            leader.wait_until(lambda: leader.status().hosts[1].state == "absent", 120)
            follower.wait_until(lambda: not follower.status().hosts[0].parts)
            network.heal(1)
            assert streams.result() == texts
        assert leader.wait_for_recovery(2).path == "gms"


@pytest.mark.long
def test_an_adapter_reaches_the_ranks_of_both_hosts_and_outlasts_its_files(kind, tmp_path):
    spread = spread_named(f"{kind.name}-tensor")
    model = spread.write_model(tmp_path / "model")
    adapter = write_adapter(tmp_path / "adapter", base=model)
    at_start = {"vllm": "--lora-modules", "sglang": "--lora-paths"}[kind.name]
    flags = *kind.lora_flags, at_start, f"early={adapter}"
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}
    with Stock(kind, tmp_path, *kind.cpu_flags, *flags, model=model) as stock:
        adapted = answers(stock.wait_until_up(), 2, model=kind.lora_model.format("early"))
        assert adapted != answers(stock, 2)
    with spread_replica(spread, model, tmp_path, *flags, **variables) as (network, leader, _):
        leader.wait_for("parked")
        # Or the second host would find the leader's copies there.
        run(*network.hosts[1].via, "mount", "-t", "tmpfs", "tmpfs", leader.run_dir, check=True)
        leader.change_adapter(kind, "load", "late", adapter)
        for _ in ("before the failover", "after it"):
            for name in ("early", "late"):
                assert_answers_like(leader, adapted, model=kind.lora_model.format(name))
            assert leader.status().alerts == []
            (adapter / "adapter_model.safetensors").write_bytes(b"gone")
            leader.kill_primary()
        assert leader.wait_for_recovery().path == "shadow"


class PlacedByRay(Protected):
    """One host's view of the replica that the example's `driver` runs."""

    def __init__(self, driver, run_dir):
        vars(self).update(vars(driver))
        self.run_dir = run_dir


@pytest.mark.long
def test_ray_places_one_command_on_each_node(kind, stock_run, tmp_path):
    spread = spread_named(f"{kind.name}-tensor")
    model, texts = stock_run(kind, spread.has_experts)
    trust.create(tmp_path / "peers.pem")
    port = free_port()
    flags = *spread.all_flags, *kept_kv.FLAGS[kind.name], "--host", "0.0.0.0", *kind.switch
    flags += "--recover-peer-certificate", tmp_path / "peers.pem"
    flags += "--recover-dir", tmp_path / "run{rank}"
    without_ray = "env", f"PYTHONPATH={spread.environment()['PYTHONPATH']}"
    options = ["--hosts=2", "--gpus-per-host=0"]
    options += [f"--on-followers={word}" for word in spread.follower_flags.split()]
    with two_hosts() as (network, variables):
        hosts = zip(network.hosts, variables, strict=True)
        nodes = [Node(host.address, host.via, spread.environment(**own)) for host, own in hosts]
        with ray_cluster(nodes, tmp_path / "ray") as cluster:
            command = cluster.example(
                *options, "--", *without_ray, *kind.command(model, port, *flags)
            )
            with Server(command, tmp_path / "driver", cluster.env, port) as driver:
                leader, follower = (PlacedByRay(driver, tmp_path / f"run{rank}") for rank in (0, 1))
                words = psutil.Process(leader.wait_until(leader.status, 120).pid).cmdline()
                (address,) = {host.address for host in network.hosts if host.address in str(words)}
                leader.url = f"http://{address}:{port}"
                for _ in range(2):
                    kill_a_followers_worker(leader, follower, spread, texts)
                supervisors = [host.pid for host in leader.status().hosts]
            assert driver.process.returncode == 0
            assert not any(map(is_alive, supervisors))
