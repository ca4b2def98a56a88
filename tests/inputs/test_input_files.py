"""What is copied, linked and compared of an input, and what of an environment."""

import asyncio
import os
from contextlib import closing
from pathlib import Path

import pytest

from llm_recover.contract.pins import Hub, Input, Pin, name_in
from llm_recover.contract.plugin import Endpoint, Service
from llm_recover.errors import RecoverError
from llm_recover.inputs import copies, origins, pinning
from llm_recover.snapshot import dependencies


@pytest.fixture
def model(tmp_path):
    names = ["config.json", "a b.jinja", "code/naïve.py", "model.safetensors", "draft/model.bin"]
    names += [".git/HEAD", "checkpoint-500/config.json", "server.log", "snapshots/manifest.json"]
    for name in names:
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_text(name)
    return tmp_path / "model"


def pin(source, tmp_path, ours=()):
    return asyncio.run(pinning.pin(source, tmp_path / "pinned-1", {}, ours))


def test_small_files_are_copied_and_weights_are_linked(model, tmp_path):
    pinned = pin(Input(f"{model}/", "model"), tmp_path, [model / "snapshots"])
    assert set(pinned.digests) == {"config.json", "a b.jinja", "code/naïve.py"}
    assert set(pinned.links) == {"model.safetensors", "draft/model.bin"}
    assert name_in(pinned.path) == str(model)
    assert Path(pinned.path, "draft/model.bin").readlink() == model / "draft/model.bin"
    (model / "server.log").write_text("more")
    assert origins.changes(pinned, [model / "snapshots"]) == []


def test_a_change_with_the_same_size_and_time_is_found(model, tmp_path):
    pinned, before = pin(Input(str(model), "model"), tmp_path), (model / "config.json").stat()
    assert origins.changes(pinned) == []
    (model / "config.json").unlink()
    (model / "config.json").write_text("CONFIG.JSON")
    os.utime(model / "config.json", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert origins.changes(pinned) == [f"{model}/config.json has changed"]
    Path(pinned.path, "config.json").unlink()
    with pytest.raises(RecoverError, match=r"config\.json has changed"):
        pinning.restore(pinned)


def test_a_huge_or_endless_subfolder_is_linked_as_a_whole(model, tmp_path):
    (model / "data").mkdir()
    for name in ("left", "right"):
        (model / "data" / name).symlink_to(model / "data")
    assert "data" in pin(Input(str(model), "model"), tmp_path).links


@pytest.mark.parametrize("name", ["s3://bucket/model", "{{ text }}" * 1000, "a\0b", "org/x:Q4_0"])
def test_a_name_that_is_no_file_and_no_repository_stays(name, tmp_path):
    source = Input(name, "files", Hub())
    assert pin(source, tmp_path) == Pin(source)


def test_nothing_is_copied_of_a_folder_that_a_client_calls_an_adapter(model, tmp_path):
    assert pin(Input(str(model), "adapter"), tmp_path).path is None
    assert not (tmp_path / "pinned-1").exists()


def test_the_last_replica_to_leave_removes_a_folder(tmp_path):
    (abandoned := tmp_path / "pinned-1").mkdir()
    first = copies.Folder.new(tmp_path)
    with closing(copies.Folder.around(f"{first.path}/disk/model", tmp_path)):
        first.close()
        copies.remove_abandoned(tmp_path)
        assert first.path.exists()
        assert not abandoned.exists()
    assert not first.path.exists()


@pytest.mark.parametrize(
    ("name", "value", "counts"),
    [
        *[(name, "x", True) for name in ("API_KEY", "AWS_SECRET_ACCESS_KEY", "TZ", "PATH")],
        *[(name, "1", True) for name in ("MY_SERVICE_TOKEN", "DB_PORT", "LLM_RECOVER_CPU")],
        *[(name, "x", False) for name in ("HOSTNAME", "POD_IP", "LLM_RECOVER_DIR", "_")],
        ("LLM_SERVICE_HOST", "10.0.0.1", False),
        ("LLM_PORT", "tcp://10.0.0.1:8000", False),
        ("LLM_PORT_8000_TCP_ADDR", "10.0.0.1", False),
        ("MY_POD_IP", "10.0.0.1", False),
        ("HOME", "/home/other", False),
        ("HF_TOKEN", "other", True),
    ],
)
def test_every_variable_counts_for_a_snapshot_but_those_of_the_pod(name, value, counts):
    assert (dependencies.facts({name: value}, []) != dependencies.facts({}, [])) == counts


def key_of(*arguments, hints=None):
    words = list(map(str, arguments))
    service = Service(Endpoint("", 0), engine_arguments=words, hints_in_paths=hints)
    return dependencies.key_of("vllm", service)


def test_a_models_folder_is_in_the_key_only_as_far_as_it_can_show_in_answers(tmp_path):
    folders = [tmp_path / name for name in ("one", "two", "Vicuna-7b")]
    for folder in folders:
        folder.mkdir()
    assert len({key_of(folder) for folder in folders}) == 3  # it is the served name
    one, two, vicuna = (key_of(f"--model={folder}", hints=["vicuna"]) for folder in folders)
    assert one == two != vicuna
    assert key_of(f"--tokenizer={folders[0]}", hints=["vicuna"]) != one


def test_a_pods_trace_attributes_count_only_if_the_engine_traces():
    def count(*arguments):
        with_them = dependencies.facts({"OTEL_RESOURCE_ATTRIBUTES": "pod=a"}, arguments)
        return with_them != dependencies.facts({}, arguments)

    assert (count(), count("--otlp-traces-endpoint=localhost:4317")) == (False, True)


@pytest.mark.parametrize("secret", ["--api-key {} other", "--admin-api-key={}", "--hf-token {}"])
def test_a_replaced_key_leaves_the_command_the_same_and_changes_a_fact(secret):
    old, new = (f"model {secret} --max-num-batched-tokens 8".format(k).split() for k in "ab")
    assert key_of(*old) == key_of(*new)
    assert key_of(*old) != key_of(*old[:-1], "9")
    assert dependencies.facts({}, old) != dependencies.facts({}, new)
