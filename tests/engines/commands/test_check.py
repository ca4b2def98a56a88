"""`llm-recover check`, with each engine's own parser."""

import json

import pytest

from harness.engines import model_path
from harness.servers import ROOT, environment, run
from llm_recover.system.units import GIB, MIB

pytestmark = pytest.mark.engine

LAYOUT = {"vllm": "-dp 2 -pp 2", "sglang": "--dp-size 2 --pp-size 2"}
PROCESSES = {"vllm": 10, "sglang": 7}
REFUSED = "--enable-eplb --cpu-offload-gb 1"


def check(kind, *words, options=("--json",)):
    program = ROOT / f".venv-{kind.name}" / "bin" / "llm-recover"
    return run(program, "check", *options, "--", kind.name, "serve", *words, env=environment())


@pytest.mark.long_on("vllm")
def test_it_accepts_a_layout_and_estimates_its_shadow_from_the_configuration(kind, tmp_path):
    (tmp_path / "config.json").write_bytes((model_path() / "config.json").read_bytes())
    flags = *LAYOUT[kind.name].split(), *kind.switch, "--chat-template", "gone.jinja"
    result = check(kind, tmp_path, *flags)
    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["can_be_protected"], verdict["causes"]) == (0, True, [])
    assert verdict["unchecked"][0] == "the file gone.jinja: it is not here"
    assert not any("the model" in entry for entry in verdict["unchecked"])
    assert verdict["forced"]
    assert verdict["shadow"]["host_bytes"] == PROCESSES[kind.name] * 700 * MIB
    assert 640 * MIB < verdict["shadow"]["bytes_on_each_gpu"] < 2 * GIB


@pytest.mark.long_on("sglang")
def test_it_gives_every_cause_and_leaves_a_missing_model_unchecked(kind):
    result = check(kind, "team/not-here", *REFUSED.split(), "--recover-shadows", "two", options=())
    assert result.returncode == 2
    causes, _, unchecked = result.stdout.partition("Not checked:")
    assert all(flag in causes for flag in ("--enable-eplb", "--cpu-offload-gb", "-shadows must"))
    assert "the model team/not-here" in unchecked


@pytest.mark.long
def test_a_flag_that_the_engine_lacks_is_a_cause(kind):
    result = check(kind, "team/not-here", "--oops")
    assert result.returncode == 2
    (cause,) = json.loads(result.stdout)["causes"]
    assert "itself does not take it: unrecognized arguments: --oops" in cause


KSERVE = """--served-model-name m --port 8000 --disable-access-log-for-endpoints /health,/ping
    --shutdown-timeout 15 --api-server-count 8 --enable-expert-parallel --data-parallel-size 16
    --data-parallel-size-local 8 --data-parallel-rpc-port 5555 --data-parallel-start-rank 0"""
NODES = "--tp-size 16 --nnodes 2 --node-rank 1 --dist-init-addr 10.213.0.1:5000"


@pytest.mark.long
def test_it_accepts_one_hosts_command_and_counts_that_hosts_processes(kind):
    flags, seat, processes = {
        "vllm": (KSERVE, "DP ranks 0-7, and leads at 127.0.0.1:5555", 18),
        "sglang": (NODES, "node 1, and follows the leader at 10.213.0.1:5000", 9),
    }[kind.name]
    verdict = json.loads(check(kind, "/mnt/models", *flags.split()).stdout)
    assert (verdict["can_be_protected"], verdict["causes"]) == (True, [])
    assert f"the other hosts: this is {seat}" in verdict["unchecked"]
    assert ("the peer certificate" in str(verdict["unchecked"])) == (kind.name == "sglang")
    assert verdict["shadow"]["host_bytes"] == processes * 700 * MIB


def test_a_missing_engine_is_unchecked_and_dynamo_is_refused_by_name():
    program = ROOT / ".venv-vllm" / "bin" / "llm-recover"
    result = run(program, "check", "--", "sglang", "serve", "m")
    assert (result.returncode, "it is not installed" in result.stdout) == (0, True)
    result = run(program, "check", "--", "python", "-m", "dynamo.vllm", "--model", "m")
    assert (result.returncode, "dynamo.vllm has no HTTP server" in result.stdout) == (2, True)


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        (["vllm", "--kv-transfer-config.kv_connector=NixlConnector"], "NixlConnector"),
        (["sglang", "--disaggregation-mode", "decode"], "--disaggregation-mode"),
    ],
)
def test_a_server_that_peers_connect_to_cannot_have_snapshots(words, flag, tmp_path):
    engine, *flags = words
    program = ROOT / ".venv-vllm" / "bin" / "llm-recover"
    result = run(program, "serve", "--snapshot-dir", tmp_path, "--", engine, "serve", "m", *flags)
    assert result.returncode == 2
    assert f"snapshots cannot be combined with {flag}" in result.stderr
