"""What the plugins use of their engines, against the engines' source. No engine is started."""

import ast
import logging
import sys
from importlib import metadata

import pytest

import check_engine
from harness.servers import BIN, ROOT, environment, free_port, run
from llm_recover.coupling import review
from llm_recover.coupling.check import SourceCheck
from llm_recover.coupling.declaration import package_directory
from vllm_recover.command import PLUGIN
from vllm_recover.coupling import COUPLING

WORKER = "vllm.v1.worker.gpu_worker.Worker"


def site_packages(venv):
    (directory,) = ROOT.glob(f".venv-{venv}/lib/*/site-packages")
    return directory


def check(*arguments):
    return run(sys.executable, check_engine.__file__, *arguments, env=environment())


def edited_vllm(directory, file, old, new):
    """Make in `directory` a copy of vLLM, mostly of links, in which one file differs."""
    original = site_packages("vllm")
    (dist_info,) = original.glob("vllm-*.dist-info")
    (directory / dist_info.name).symlink_to(dist_info)
    copy = directory
    *folders, name = ["vllm", *file.split("/")]
    for folder in folders:
        original /= folder
        copy /= folder
        copy.unlink(missing_ok=True)
        copy.mkdir()
        for entry in original.iterdir():
            (copy / entry.name).symlink_to(entry)
    text = (original / name).read_text()
    assert old in text
    (copy / name).unlink()
    (copy / name).write_text(text.replace(old, new))
    return directory


@pytest.mark.slow  # `make check` installs only one engine
@pytest.mark.parametrize("venv", ["vllm", "vllm-previous", "sglang"])
def test_each_supported_release_is_as_reviewed(venv):
    result = check(venv.partition("-")[0], "--source", site_packages(venv))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_an_older_sglang_fails_with_the_names_that_it_lacks():
    result = check("sglang", "--version", "0.5.23")
    assert result.returncode == check_engine.MISSING
    assert "Missing names" in result.stdout, result.stderr
    missing = result.stdout.split("\n\n")[1]
    for name in ("_reserve_http_socket", "_finish_generate_request", "build_load_spec"):
        assert name in missing


def test_a_renamed_overridden_method_fails_the_start_and_the_doctor_by_name(tmp_path):
    edited_vllm(tmp_path, "v1/worker/gpu_worker.py", "def extend_kv_cache(", "def grow_kv_cache(")
    env = environment(LLM_RECOVER_CPU=1, HF_HUB_OFFLINE=1)
    env["PYTHONPATH"] = f"{tmp_path}:{env['PYTHONPATH']}"
    command = [BIN / "vllm", "serve", "m", "--host", "127.0.0.1", "--port", free_port()]
    start = run(BIN / "llm-recover", "serve", "--", *command, env=env)
    assert start.returncode == 2
    assert f"lacks {WORKER}.extend_kv_cache, which recovery uses" in start.stderr
    assert "starting e1" not in start.stderr
    doctor = run(BIN / "llm-recover", "doctor", "--json", env=env)
    assert doctor.returncode == 1
    assert f"lacks {WORKER}.extend_kv_cache," in doctor.stdout


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("v1/engine/core.py", "run_busy_loop"),  # patched
        ("v1/engine/core.py", "_reset_caches"),  # called on an annotated parameter
        ("v1/worker/gpu_worker.py", "checkpoint_restore"),  # inherited
        ("v1/worker/extensible_kv_cache.py", "warmup_committable_blocks"),  # assigned
        ("model_executor/utils.py", "weights_already_processed"),  # imported
    ],
)
def test_every_kind_of_use_is_missed_when_it_is_renamed(tmp_path, file, name):
    edited_vllm(tmp_path, file, name, "renamed")
    missing = SourceCheck(COUPLING, tmp_path / "vllm", metadata.version("vllm")).missing()
    assert {found.rpartition(".")[2] for found in missing} == {name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "listed"),
    [
        (
            "v1/worker/gpu_worker.py",
            "def extend_kv_cache(self, num_blocks: int) -> None:\n",
            "def extend_kv_cache(self, num_blocks: int) -> None:\n        self.extra = 1\n",
            f"reviewed ones (1):\n  {WORKER}.extend_kv_cache\n",
        ),
        (
            "v1/worker/gpu_worker.py",
            "def extend_kv_cache(self, num_blocks: int)",
            "def extend_kv_cache(self, num_blocks: int, zero=True)",
            "was (self, num_blocks)\n    now (self, num_blocks, zero=True)",
        ),
        (
            "v1/worker/gpu_worker.py",
            "    def extend_kv_cache(",
            "    def kv_plan(self): ...\n    def extend_kv_cache(",
            f"without @override (1):\n  {WORKER}.kv_plan\n",
        ),
        ("engine/arg_utils.py", '"--runner"', '"--walker"', "Unreviewed flags (1):\n  --walker\n"),
    ],
    ids=["body", "signature", "collision", "flag"],
)
def test_a_change_that_breaks_no_name_asks_for_a_reading(tmp_path, file, old, new, listed):
    result = check("vllm", "--source", edited_vllm(tmp_path, file, old, new))
    assert result.returncode == check_engine.UNREVIEWED
    assert listed in result.stdout


def test_only_a_flag_that_nobody_has_reviewed_gives_a_warning(caplog):
    known = "--max_model_len=8 --no-enable-lora --disable-eplb --enforce-eag -tp 2 --api-key k"
    ours = "--plugin recover --recover-shadows 2"
    nested = "--compilation-config.mode=0 --compilation-config.custom_ops+ all"
    with caplog.at_level(logging.WARNING):
        PLUGIN.describe(f"vllm serve m {known} {ours} {nested} --from-a-fork=secret".split())
    (warning,) = caplog.messages
    assert warning.startswith("--from-a-fork has not been reviewed")


@pytest.mark.parametrize("release", COUPLING.releases)
def test_each_release_has_a_record_with_every_patch(release):
    bodies = review.recorded(COUPLING, release).bodies
    assert {patch.target for patch in COUPLING.patches} <= bodies.keys()


@pytest.fixture(scope="module")
def installed():
    return SourceCheck(COUPLING, package_directory("vllm"), metadata.version("vllm"))


def test_each_patch_names_code_of_ours(installed):
    for patch in COUPLING.patches:
        assert installed.source.find(f"vllm_recover.{patch.replacement}"), patch


def attributes_set_by(node):
    match node:
        case ast.Attribute(
            value=ast.Name("self" | "args" | "step" | "generation" | "module" | "found")
        ):
            return []  # objects of our own, and parsed flags
        case ast.Attribute(ctx=ast.Store(), attr=name):
            return [name]
        case ast.Call(func=function, args=[_, ast.Constant(name), _]):
            is_patch = ast.unparse(function) in ("wrap", "patch.object", "setattr")
            return [name] if is_patch else []
    return []


def test_every_attribute_that_the_vllm_plugin_sets_is_checked(installed):
    checked = {name.rpartition(".")[2] for name in installed.declared() | installed.uses.names}
    files = package_directory("vllm_recover").rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    assigned = {name for node in nodes for name in attributes_set_by(node)}
    assert {"warmup_committable_blocks", "allocate_slots"} <= assigned
    assert assigned - checked == set()
