"""Options as people type them, and reading them from a vLLM command."""

import math
import sys
from pathlib import Path

import pytest

from harness.servers import BIN, run
from llm_recover.cli import engine_command
from llm_recover.contract.canary import Canary, canary_tokens
from llm_recover.contract.plugin import Endpoint, Tls, plugin_for
from llm_recover.errors import UsageError
from llm_recover.options import Options, given_flags, is_on, resolve
from vllm_recover.command import PLUGIN


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("shadows", " 0 ", 0),
        ("shadows", "", 1),
        ("wait_for_shadow", "Yes", True),
        ("wait_for_shadow", "off", False),
        ("dir", "~/a b", Path.home() / "a b"),
        ("gms_socket", "/a.sock, /b.sock", (Path("/a.sock"), Path("/b.sock"))),
        ("hang_timeout", "2.5s", 2.5),
        ("shadow_memory", "4GiB", 4 << 30),
        ("shadow_memory", "4G", 4 << 30),
        ("shadow_memory", "1.5 gb", 1_500_000_000),
        ("shadow_memory", "16777216", 16 << 20),
        ("snapshot_dir", "False", None),
        ("snapshot_dir", "./off", Path("off").absolute()),
        ("criu", "none", None),
        ("gms_socket", "off", ()),
    ],
)
def test_a_flag_and_its_variable_mean_the_same(name, text, value):
    expected = Options(**{name: value})
    assert resolve({name: text}, {}) == expected
    assert resolve({}, {f"LLM_RECOVER_{name.upper()}": text}) == expected


def test_a_flag_beats_a_variable():
    assert resolve({"shadows": "2"}, {"LLM_RECOVER_SHADOWS": "3"}).shadows == 2
    for off in ("no", ""):
        assert resolve({"snapshot_dir": off}, {"LLM_RECOVER_SNAPSHOT_DIR": "/s"}) == Options()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"shadows": "-1"}, "--recover-shadows must be a whole number, 0 or more, not '-1'"),
        ({"hang_timeout": "nan"}, "--recover-hang-timeout must be a number of seconds"),
        ({"hang_timeout": "0"}, "above 0"),
        ({"shadow_memory": "lots"}, "such as 4GiB"),
        ({"shadow_memory": "4"}, "--recover-shadow-memory must be a size with its unit"),
        ({"shadow_memory": "0.1"}, "with its unit"),
        ({"snapshot_dir": "true"}, "--recover-snapshot-dir must be a path, or `off`"),
        ({"dir": "~no-such-user/x"}, "names a user"),
        ({"shadows": "0", "wait_for_shadow": "1"}, "wait for ever"),
    ],
)
def test_a_bad_value_is_named(flags, message):
    with pytest.raises(UsageError, match=message):
        resolve(flags, {})


def test_the_enabling_variable():
    assert [is_on("X", {"X": text}) for text in ("1", "true", "", "0")] == [1, 1, 0, 0]
    with pytest.raises(UsageError, match="X must be 1 or 0"):
        is_on("X", {"X": "maybe"})


@pytest.mark.parametrize(
    ("command", "serves"),
    [
        ("vllm serve m", True),
        ("numactl -N0 /env/bin/python /env/bin/vllm serve m", True),
        ("python -m vllm.entrypoints.openai.api_server --model m", True),
        ("vllm bench serve", False),
        ("conda run -n vllm vllm serve m", True),
        ("python offline.py", False),
    ],
)
def test_only_serve_commands_are_recognised(command, serves):
    assert PLUGIN.recognises(command.split()) == serves


def test_an_unknown_command_is_refused_with_an_example():
    with pytest.raises(UsageError, match="vllm serve MODEL"):
        plugin_for(["sleep", "1"])


def test_the_address_and_our_flags_come_from_the_command_and_its_config(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "port: 1\nhost: '::1'\nrecover_shadows: 3\nrecover-wait-for-shadow: true\n"
        "served-model-name: [a, b]\nenforce-eager: false\n"
    )
    service = PLUGIN.describe(
        f"vllm serve m --port=2 -tp 2 --config {config} --ssl_certfile c.pem "
        "--config-format hf --shutdown-timeout 9".split()
    )
    assert service.endpoint == Endpoint("::1", 2, tls=Tls("c.pem"))
    assert resolve(service.flags, {}) == Options(shadows=3, wait_for_shadow=True, drain_timeout=9)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("recover-wait-for-shadow: 1", Options(wait_for_shadow=True)),
        ("recover-wait-for-shadow: 'Yes'", Options(wait_for_shadow=True)),
        ("recover-snapshot-compression: off", Options(snapshot_compression=False)),
        ("recover-dir:", Options()),
        ("recover-dir: ~/a b", Options(dir=Path.home() / "a b")),
        ("recover-gms-socket: [/a]", Options(gms_socket=(Path("/a"),))),
        ("recover-shadows: no", "must be a whole number"),
        ("recover-snapshot-dir: off", Options()),
        ("recover-hang: 30", Options(hang_timeout=30)),
        ("no-recover-snapshot-compression: true", Options(snapshot_compression=False)),
        ("recover-gms-socket: [/a, /b]", "`recover-gms-socket` in .* takes one value"),
        ("recover: {shadows: 2}", "--recover is ambiguous"),
        ("host:", "`host` in .* has no value"),
    ],
)
def test_yaml_as_people_write_it(tmp_path, line, expected):
    (config := tmp_path / "config.yaml").write_text(f"\ufeff# ours\r\n{line}\r\n")
    command = ["vllm", "serve", "m", "--config", str(config)]
    if isinstance(expected, Options):
        assert resolve(PLUGIN.describe(command).flags, {}) == expected
    else:
        with pytest.raises(UsageError, match=expected):
            resolve(PLUGIN.describe(command).flags, {})


def test_abbreviations_are_read_as_the_engine_reads_them():
    words = "vllm serve m --por 1 --recover-snapshot-d=/s --recover_wait --hf-tok t"
    service = PLUGIN.describe(words.split())
    assert (service.endpoint.port, service.hub_token) == (1, "t")
    assert resolve(service.flags, {}) == Options(snapshot_dir=Path("/s"), wait_for_shadow=True)


def test_a_config_that_the_engine_would_not_read_is_refused():
    with pytest.raises(UsageError, match="write --config FILE"):
        PLUGIN.describe(["vllm", "serve", "m", "--config=c.yaml"])


def test_the_other_commands_know_the_words_for_off():
    result = run(BIN / "llm-recover", "snapshot", "list", "--snapshot-dir", "off")
    assert (result.returncode, "turns snapshots off" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--wait-for-shadow", True),
        ("--wait-for-shadow true", True),
        ("--recover-wait-for-shadow=yes", True),
        ("--wait-for-shadow 0", False),
        ("--no-wait-for-shadow", False),
    ],
)
def test_a_switch_may_have_a_value_and_never_takes_the_command_for_one(words, value):
    parser = engine_command.parser_for("serve", None)
    parsed = engine_command.parse(parser, [*words.split(), "vllm", "serve", "m"])
    assert parsed.command == ["vllm", "serve", "m"]
    assert resolve(given_flags(parsed), {}) == Options(wait_for_shadow=value)


def test_an_allow_list_without_the_plugin_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "recover_cpu")
    with pytest.raises(UsageError, match="add `recover`"):
        PLUGIN.describe(["vllm", "serve", "m"])


def test_the_supervisor_and_gms_load_neither_torch_nor_an_engine():
    code = (
        "import sys, gms_server.cli, llm_recover.cli.main, llm_recover.supervisor.main as main\n"
        "main.plugin_for(['vllm', 'serve', 'm']).describe(['vllm', 'serve', 'm'])\n"
        "print({'torch', 'vllm'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", code).stdout == "set()\n"


def test_serve_without_a_command_says_what_it_needs():
    assert "an engine command is required" in run(BIN / "llm-recover", "serve").stderr


@pytest.mark.parametrize(
    ("dtype", "logprobs", "passes"),
    [
        ("float32", [-1.0, -2.0005], True),
        ("float32", [-1.0, -2.002], False),
        ("bfloat16", [-1.1, -2.0], True),
        ("bfloat16", [-1.3, -2.0], False),
        ("float32", [math.nan, -2.0], False),
        ("float32", [-1.0], False),
    ],
)
def test_the_canary_has_a_tolerance_for_each_dtype(dtype, logprobs, passes):
    assert (Canary(dtype, logprobs).mismatch(Canary(dtype, [-1.0, -2.0])) is None) == passes


@pytest.mark.parametrize("vocabulary", [2, 256, 49152])
def test_canary_tokens_fit_any_model(vocabulary):
    tokens = canary_tokens(vocabulary, limit=10)
    assert len(tokens) == 10
    assert all(0 <= token < vocabulary for token in tokens)
