"""All that the manual promises to operators and their programs, written out.

Add to a list when the manual gains something. To change or remove an entry breaks somebody's
deployment, and needs a step under "To upgrade" in CHANGELOG.md.
"""

import argparse
import dataclasses
import inspect
import json
import re
import shutil
import signal
from contextlib import closing
from pathlib import Path
from typing import get_args
from unittest.mock import AsyncMock, MagicMock

import msgspec
import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import gms_server.cli
import llm_recover.cli.main
from harness.scripted import ScriptedReplica
from harness.servers import BIN, ROOT, GmsServer, run
from llm_recover import options, pytorch
from llm_recover.contract.plugin import plugin_for
from llm_recover.contract.status import EngineStatus, HostStatus, SnapshotStatus, Status
from llm_recover.doctor.findings import Finding
from llm_recover.doctor.report import DoctorReport
from llm_recover.drill.report import DrillReport
from llm_recover.gms import protocol
from llm_recover.snapshot.store import Snapshot
from llm_recover.supervisor.metrics import Metrics
from llm_recover.supervisor.replica import EXIT_GPU_NEEDS_RESET
from llm_recover.supervisor.state.baseline import Baseline

# Each option: its variable, its default, a value as it is typed, and what that value means.
OPTIONS = {
    "shadows": ("LLM_RECOVER_SHADOWS", 1, "2", 2),
    "shadow-memory": ("LLM_RECOVER_SHADOW_MEMORY", None, "4GiB", 4 << 30),
    "keep-kv": ("LLM_RECOVER_KEEP_KV", True, "0", False),
    "fork": ("LLM_RECOVER_FORK", True, "0", False),
    "wait-for-shadow": ("LLM_RECOVER_WAIT_FOR_SHADOW", False, "yes", True),
    "dir": ("LLM_RECOVER_DIR", None, "/a", Path("/a")),
    "gms-socket": ("LLM_RECOVER_GMS_SOCKET", (), "/a,/b", (Path("/a"), Path("/b"))),
    "hang-timeout": ("LLM_RECOVER_HANG_TIMEOUT", 120, "7", 7),
    "start-timeout": ("LLM_RECOVER_START_TIMEOUT", 3600, "7", 7),
    "hold-timeout": ("LLM_RECOVER_HOLD_TIMEOUT", 600, "7", 7),
    "hold-limit": ("LLM_RECOVER_HOLD_LIMIT", 10000, "7", 7),
    "drain-timeout": ("LLM_RECOVER_DRAIN_TIMEOUT", 30, "7", 7),
    "peer-certificate": ("LLM_RECOVER_PEER_CERTIFICATE", None, "/a", Path("/a")),
    "snapshot-dir": ("LLM_RECOVER_SNAPSHOT_DIR", None, "/a", Path("/a")),
    "snapshot-limit": ("LLM_RECOVER_SNAPSHOT_LIMIT", None, "4GiB", 4 << 30),
    "snapshot-compression": ("LLM_RECOVER_SNAPSHOT_COMPRESSION", True, "off", False),
    "snapshot-multi-gpu": ("LLM_RECOVER_SNAPSHOT_MULTI_GPU", False, "1", True),
    "criu": ("LLM_RECOVER_CRIU", None, "/a", Path("/a")),
}
SWITCHES = ["keep-kv", "fork", "wait-for-shadow", "snapshot-compression", "snapshot-multi-gpu"]

# These take every option and an engine's command, and the flags that are listed here.
COMMANDS_AROUND_AN_ENGINE = {
    "serve": [],
    "check": ["--json"],
    "drill": ["--json", "--kills"],
    "snapshot create": [],
}

# Each parameter: its flags or its name, then its variable and its default, if it has them.
DIR = "--dir --recover-dir $LLM_RECOVER_DIR"
SNAPSHOT_DIR = "--snapshot-dir --recover-snapshot-dir $LLM_RECOVER_SNAPSHOT_DIR"
COMMANDS = {
    "status": [DIR, "--json", "--watch"],
    "failover": [DIR, "--timeout =60"],
    "": ["--version"],
    "reload": ["command", DIR, "--timeout =60", "--env"],
    "failures": [DIR, "--json", "--csv"],
    "savings": [
        *("trace", "--pause =7", "--shadow-seconds", "--kv-percent =9", "--fleet-gpus", "--days"),
        *("--plot", "--json"),
    ],
    "doctor": [
        "--criu --recover-criu $LLM_RECOVER_CRIU",
        "--peer-certificate --recover-peer-certificate $LLM_RECOVER_PEER_CERTIFICATE",
        "--json",
    ],
    "peer-certificate": ["path"],
    "demo": ["--engine =vllm", "--model =HuggingFaceTB/SmolLM2-135M-Instruct"],
    "snapshot list": [SNAPSHOT_DIR, "--json"],
    "snapshot inspect": [SNAPSHOT_DIR, "name", "--json"],
    "snapshot verify": [SNAPSHOT_DIR, "name"],
    "snapshot prune": [SNAPSHOT_DIR, "name", "--all"],
}
GMS_COMMANDS = {
    "": ["--socket", "--device"],
    "list": ["--socket", "--json", "--all"],
    "evict": ["--socket", "fingerprint"],
}

# The type and the labels of each, without the prefix `llm_recover_` or a counter's `_total`.
METRICS = {
    "serving": ("gauge", []),
    "recovering": ("gauge", []),
    "shadows_ready": ("gauge", []),
    "shadows_wanted": ("gauge", []),
    "unprotected_seconds": ("counter", []),
    "recoveries": ("counter", ["cause", "path"]),
    "recovery_seconds": ("histogram", ["le", "path"]),
    "last_recovery_phase_seconds": ("gauge", ["phase"]),
    "requests_waiting": ("gauge", []),
    "log_lines_dropped": ("counter", []),
    "requests_held": ("counter", []),
    "requests_resent": ("counter", []),
    "requests_resumed": ("counter", []),
    "requests_failed": ("counter", ["code"]),
    "kv_kept_tokens": ("counter", []),
    "gms_bytes": ("gauge", []),
    "alerts": ("gauge", []),
    "shadow_host_bytes": ("gauge", []),
    "shadow_gpu_bytes": ("gauge", []),
    "kv_bytes": ("gauge", []),
    "kv_given_up_bytes": ("gauge", []),
    "build_info": ("gauge", ["engine", "version"]),
}
CAUSES = {"exit", "hang", "device", "planned"}
RUNGS = {"shadow", "snapshot", "gms", "cold"}

STATUS_FIELDS = {
    "state",
    "address",
    "pid",
    "engines",
    "gms",
    "recoveries",
    "alerts",
    "snapshot",
    "devices",
    "loader_reason",
    "canary_tolerance",
    "changed_inputs",
    "waiting_for",
    "hosts",
    "versions",
    "shadow_cost",
}
ENGINE_FIELDS = {"id", "state", "started_from", "pids", "start_seconds"}
GMS_FIELDS = {"pid", "committed_bytes"}
RECOVERY_FIELDS = {
    "cause",
    "path",
    "seconds",
    "phases",
    "reason",
    "ended_at",
    "kept_tokens",
    "why_none_kept",
}
HOST_FIELDS = {"name", "state", "machine?", "pid?", "gms?", "parts?"}
SNAPSHOT_FIELDS = {"state", "path", "captured_bytes", "expected_bytes"}
DRILL_FIELDS = {
    "passed",
    "problems",
    "restart_seconds",
    "pause_seconds",
    "long_prompt_tokens",
    "long_prompt_first_token_seconds",
    "recoveries",
    "requests",
    "resumed_streams",
    "failed_requests",
    "wrong_answers",
    "compared_tokens",
    "near_ties",
    "tolerance",
    "shadow_device_bytes",
    "shadow_host_bytes",
    "stock_kv_tokens",
    "kv_tokens_given_up",
    "loader_reason",
    "left_behind",
}

LIBRARY = {
    "SharedWeights": "(socket, identity, device, *, want='either', timeout=600, label='')",
    "SharedWeights.loading": "(self)",
    "SharedWeights.publish": "(self, model, metadata=None)",
    "SharedWeights.attach": "(self, model, *, keep_built=False)",
    "SharedWeights.tensors": "(self)",
    "SharedWeights.close": "(self)",
    "ParkableBuffer": "(nbytes, device)",
    "ParkableBuffer.back": "(self, spans=None, *, timeout=0)",
    "ParkableBuffer.park": "(self)",
    "ParkableBuffer.close": "(self)",
    "files_identity": "(files)",
}

# By the tag that each message carries. A field with `?` may be left out.
GMS_REQUESTS = {
    "Acquire": ["key", "want", "timeout", "label?", "unlisted?"],
    "Allocate": ["size", "id?"],
    "Free": ["id"],
    "Commit": ["manifest"],
    "Export": ["ids"],
    "Condemn": [],
    "ListSets": ["with_unlisted?"],
    "Evict": ["fingerprint?", "device?"],
}
GMS_REPLIES = {
    "Granted": ["writable", "sizes", "manifest"],
    "Allocated": ["id"],
    "Done": [],
    "Sets": ["sets", "only_device?"],
    "Refused": ["code", "reason"],
}


def llm_recover_here(*words):
    return CliRunner().invoke(llm_recover.cli.main.app, list(map(str, words)))


def commands_of(command, path=""):
    """The parameters of a command and of each below it, in the form of `COMMANDS`."""
    subcommands = getattr(command, "commands", {})
    found = {}
    if command.params or not subcommands:
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        found[path] = [describe_parameter(parameter) for parameter in shown]
    for name, subcommand in subcommands.items():
        found |= commands_of(subcommand, f"{path} {name}".strip())
    return found


def describe_parameter(parameter):
    words = list(parameter.opts)
    if parameter.envvar:
        words.append(f"${parameter.envvar}")
    if parameter.default:
        words.append(f"={parameter.default}")
    return " ".join(words)


def fields_of(struct):
    return [
        field.encode_name if field.required else f"{field.encode_name}?"
        for field in msgspec.structs.fields(struct)
    ]


def choices_of(struct, name):
    (field,) = [field for field in msgspec.structs.fields(struct) if field.name == name]
    return set(get_args(field.type))


def parse_engine_flags(*words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    options.add_flags(parser)
    return options.resolve(options.given_flags(parser.parse_args(words)), {})


def test_the_options_and_their_defaults():
    defaults = dataclasses.asdict(options.resolve({}, {}))
    found = {name.replace("_", "-"): default for name, default in defaults.items()}
    assert found == {name: default for name, (_, default, _, _) in OPTIONS.items()}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_a_flag_and_a_variable(name):
    variable, _, typed, meant = OPTIONS[name]
    expected = options.Options(**{name.replace("-", "_"): meant})
    assert parse_engine_flags(f"--recover-{name}", typed) == expected
    assert options.resolve({}, {variable: typed}) == expected


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_stands_alone_and_has_an_opposite(name):
    attribute = name.replace("-", "_")
    assert getattr(parse_engine_flags(f"--recover-{name}"), attribute) is True
    assert getattr(parse_engine_flags(f"--no-recover-{name}"), attribute) is False


def test_the_variables_that_are_no_options():
    assert options.ENABLE_VARIABLE == "LLM_RECOVER"
    assert options.CPU_VARIABLE == "LLM_RECOVER_CPU"


def test_the_subcommands_and_their_flags():
    parsed_elsewhere = {name: [] for name in COMMANDS_AROUND_AN_ENGINE}
    found = commands_of(typer.main.get_command(llm_recover.cli.main.app))
    assert found == COMMANDS | parsed_elsewhere


@pytest.mark.parametrize("name", COMMANDS_AROUND_AN_ENGINE)
def test_the_flags_before_an_engines_command(name):
    expected = {"--help", *COMMANDS_AROUND_AN_ENGINE[name]}
    for option in OPTIONS:
        expected |= {f"--{option}", f"--recover-{option}"}
    for switch in SWITCHES:
        expected |= {f"--no-{switch}", f"--no-recover-{switch}"}
    shown = run(BIN / "llm-recover", *name.split(), "--help").stdout
    flag_lines = re.findall(r"^  -.*", shown, re.MULTILINE)
    assert set(re.findall(r"--[a-z-]+", " ".join(flag_lines))) == expected


def test_the_commands_and_flags_of_gms_server():
    assert commands_of(typer.main.get_command(gms_server.cli.app)) == GMS_COMMANDS


def test_the_page_of_commands_leaves_none_out():
    page = (ROOT / "docs" / "commands.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+(?: [a-z]+)?)", page, re.MULTILINE)
    gms_commands = [f"gms-server {name}".strip() for name in GMS_COMMANDS]
    assert {"", *rows} >= {*COMMANDS, *COMMANDS_AROUND_AN_ENGINE}
    assert [name for name in gms_commands if f"| `{name}" not in page] == []


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    """It has recovered once, so that everything about recoveries has a value."""
    with ScriptedReplica(tmp_path_factory.mktemp("replica")) as replica:
        replica.wait_for("parked")
        replica.kill_primary()
        replica.wait_for_recovery()
        yield replica


def test_the_gateway_answers_its_own_routes_and_passes_on_others(replica):
    live = replica.http.get("/recover/live")
    assert live.status_code == 200
    assert live.content == b""  # the scriptable engine would have described the request
    assert "llm_recover_serving 1.0" in replica.http.get("/metrics").text
    assert replica.http.get("/recover/other").json()["target"] == "/recover/other"


@pytest.mark.parametrize(
    ("command", "routes"),
    [
        ("vllm serve MODEL", {"/health", "/health_generate", "/ping"}),
        ("sglang serve MODEL", {"/health", "/health_generate", "/ping", "/ready"}),
    ],
)
def test_the_readiness_routes(command, routes):
    words = command.split()
    assert plugin_for(words).describe(words).readiness_routes == routes


def test_the_metrics_and_their_labels(replica):
    families = {
        family.name.removeprefix("llm_recover_"): family
        for family in text_string_to_metric_families(replica.http.get("/metrics").text)
        if family.name.startswith("llm_recover_")
    }
    found = {}
    for name, family in families.items():
        labels = {label for sample in family.samples for label in sample.labels}
        found[name] = (family.type, sorted(labels))
    assert found == METRICS
    recoveries = families["recoveries"].samples
    assert {sample.labels["cause"] for sample in recoveries} == CAUSES
    assert {sample.labels["path"] for sample in recoveries} == RUNGS


def test_the_metrics_that_need_snapshots_or_several_hosts():
    """No real replica has both. A mock has everything."""
    replica = MagicMock(shadow_host_bytes=0, baseline=Baseline())
    replica.software.versions.return_value = None
    replica.describe.return_value = HostStatus("node 0", "leading")
    types = {family.name: family.type for family in Metrics(replica).collect()}
    assert types["llm_recover_snapshot_ready"] == types["llm_recover_host_missing"] == "gauge"


def test_the_fields_of_status(replica):
    result = llm_recover_here("status", "--json", "--dir", replica.run_dir)
    assert result.exit_code == 0
    status = json.loads(result.stdout)
    assert set(status) == STATUS_FIELDS
    assert set(status["engines"][0]) == ENGINE_FIELDS
    assert set(status["gms"]) == GMS_FIELDS
    assert set(status["recoveries"][0]) == RECOVERY_FIELDS
    assert set(fields_of(SnapshotStatus)) == SNAPSHOT_FIELDS
    assert set(fields_of(HostStatus)) == HOST_FIELDS


def test_the_states_in_status():
    assert choices_of(Status, "state") == {"starting", "serving", "recovering", "stopping"}
    assert choices_of(EngineStatus, "state") == {"starting", "serving", "parked"}
    assert choices_of(EngineStatus, "started_from") == {"cold", "gms", "snapshot"}
    assert choices_of(SnapshotStatus, "state") == {"none", "capturing", "ready"}
    assert choices_of(HostStatus, "state") == {
        "leading",
        "following",
        "leaving",
        "silent",
        "absent",
    }


@pytest.mark.parametrize(("passed", "exit_status"), [(True, 0), (False, 1)])
def test_the_fields_and_the_exit_status_of_a_drill(monkeypatch, passed, exit_status):
    monkeypatch.setattr("llm_recover.cli.drill.run_drill", lambda *_: DrillReport(passed))
    result = llm_recover_here("drill", "--json", "--", "vllm", "serve", "MODEL")
    assert result.exit_code == exit_status
    assert set(json.loads(result.stdout)) == DRILL_FIELDS


@pytest.mark.parametrize(("offers_shadow", "exit_status"), [(True, 0), (False, 1)])
def test_the_fields_and_the_exit_status_of_doctor(monkeypatch, offers_shadow, exit_status):
    report = DoctorReport("1", "3.11", [Finding("kernel", "ok", "")], {"shadow": offers_shadow})
    monkeypatch.setattr("llm_recover.doctor.report.examine", AsyncMock(return_value=report))
    result = llm_recover_here("doctor", "--json")
    assert result.exit_code == exit_status
    printed = json.loads(result.stdout)
    assert set(printed) == {"version", "python", "findings", "rungs"}
    assert set(printed["findings"][0]) == {"check", "result", "detail", "remedy", "blocks"}


@pytest.mark.parametrize(
    "words", ["serve --shadows many -- vllm serve MODEL", "drill --kills 0 -- vllm serve MODEL"]
)
def test_misuse_exits_with_2(words):
    result = run(BIN / "llm-recover", *words.split())
    assert result.returncode == 2
    assert "must be a whole number" in result.stderr


def test_a_replica_that_a_signal_stops_exits_with_0(tmp_path):
    with ScriptedReplica(tmp_path, "--shadows", "0") as stopped:
        stopped.wait_for("serving")
        stopped.process.send_signal(signal.SIGTERM)
        assert stopped.process.wait(60) == 0


def test_a_gpu_that_needs_a_reset_is_exit_status_75():
    assert EXIT_GPU_NEEDS_RESET == 75


def test_the_library_has_four_names():
    names = {"SharedWeights", "ParkableBuffer", "files_identity", "RecoverError"}
    assert set(pytorch.__all__) == names
    assert issubclass(pytorch.RecoverError, Exception)


@pytest.mark.parametrize("name", LIBRARY)
def test_the_librarys_signatures(name):
    found = pytorch
    for part in name.split("."):
        found = getattr(found, part)
    parameters = inspect.signature(found).parameters.values()
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    assert str(inspect.Signature(untyped)) == LIBRARY[name]


def test_the_librarys_attributes(tmp_path):
    with (
        GmsServer(tmp_path) as server,
        closing(pytorch.SharedWeights(server.socket, {}, "cpu")) as weights,
        closing(pytorch.ParkableBuffer(1 << 21, "cpu")) as buffer,
    ):
        assert {"is_writer", "metadata", "key", "nbytes"} <= set(dir(weights))
        assert {"tensor", "backed_bytes"} <= set(dir(buffer))


@pytest.mark.parametrize(
    ("union", "expected"),
    [(protocol.Request, GMS_REQUESTS), (protocol.Reply, GMS_REPLIES)],
    ids=["requests", "replies"],
)
def test_the_messages_of_gms(union, expected):
    found = {message.__struct_config__.tag: fields_of(message) for message in get_args(union)}
    assert found == expected


def test_the_parts_of_gms_messages():
    set_fields = ["key", "label", "state", "size", "allocations", "readers"]
    codes = {"protocol", "denied", "timeout", "lease", "out_of_memory", "device"}
    assert fields_of(protocol.SetKey) == ["device", "fingerprint"]
    assert fields_of(protocol.SetInfo) == set_fields
    assert choices_of(protocol.SetInfo, "state") == {"writing", "committed", "condemned"}
    assert choices_of(protocol.Refused, "code") == codes
    assert {want.value for want in protocol.Want} == {"read", "write", "either"}


def test_a_gms_frame_has_its_length_version_1_and_a_type():
    frame = protocol.CLIENT.encode(protocol.Free(7))
    assert int.from_bytes(frame[:4], "big") == len(frame) - 4
    assert msgspec.msgpack.decode(frame[4:]) == [1, {"type": "Free", "id": 7}]


@pytest.fixture
def format_1(tmp_path):
    """A snapshot that the first release wrote, alone in a snapshot directory."""
    store = tmp_path / "snapshots"
    store.mkdir(mode=0o700)
    name = "0123456789abcdef-01234567"  # the store ignores a folder of any other form
    return shutil.copytree(ROOT / "tests" / "data" / "snapshot-format-1", store / name)


def test_a_snapshot_of_format_1_is_readable(format_1):
    assert json.loads((format_1 / "manifest.json").read_text())["format"] == 1
    sizes = []
    with closing(Snapshot(format_1)) as snapshot:
        assert set(snapshot.manifest.archives) == {"images", "weights-0"}
        snapshot.verify(sizes.append)
    assert sum(sizes) == 267147 + 2097162


def test_snapshot_verify_exits_with_1_for_a_wrong_byte(format_1):
    verify = ("snapshot", "verify", "--snapshot-dir", format_1.parent)
    assert llm_recover_here(*verify).exit_code == 0
    data = format_1 / "images.data"
    data.write_bytes(bytes(data.stat().st_size))
    assert llm_recover_here(*verify).exit_code == 1


def test_the_fields_of_snapshot_list(format_1):
    result = llm_recover_here("snapshot", "list", "--json", "--snapshot-dir", format_1.parent)
    (listed,) = json.loads(result.stdout)
    assert set(listed) == {"name", "model", "created", "stored_bytes", "problem"}
