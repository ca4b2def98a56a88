"""SGLang's real launchers and hook registry, with the plugin."""

import json

import pytest

from harness.engines import cpu_environment, model_path
from harness.servers import ROOT, free_port, run
from llm_recover.coupling import review
from sglang_recover.coupling import COUPLING

pytestmark = pytest.mark.engine

PYTHON = ROOT / ".venv-sglang" / "bin" / "python"
REFUSED = [
    "--detokenizer-worker-num 2",
    "--use-ray",
    "--enable-http2",
    "--enable-memory-saver",
    "--enable-eplb",
    "--cpu-offload-gb 1",
    "--offload-group-size 2",
    '--kv-events-config {"publisher":"mine"}',
    "--disaggregation-mode prefill --pp-size 2",
    "--weight-cache-mode client",
    "--startup-weight-load-mode overlap",
    "--speculative-algorithm UNO",
]
CHECK_EACH = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
from llm_recover.errors import UsageError
from sglang_recover.refusals import check_arguments

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
messages = []
for flags in sys.argv[1:]:
    try:
        messages.append(check_arguments(parser.parse_args(["--model-path", "m", *flags.split()])))
    except UsageError as error:
        messages.append(str(error))
print(json.dumps(messages))
"""
LIST_HOOKS_AND_FLAGS = """
import argparse, json
from sglang.srt.server_args import REMOVED_FLAGS, ServerArgs
from sglang_recover import hooks

parser = argparse.ArgumentParser(add_help=False)
ServerArgs.add_cli_args(parser)
placed = [hooks.place_api_server_hooks, *hooks.for_launcher(), *hooks.for_api_server()]
placed += [*hooks.for_scheduler(), *hooks.for_detokenizer(), *hooks.for_controller()]
names = [f"{hook.__module__}.{hook.__name__}" for hook in placed]
flags = [flag for flag in parser._option_string_actions if flag not in REMOVED_FLAGS]
print(json.dumps([names, flags]))
"""


def launch(first_on_path, *flags, **variables):
    command = ["-m", "sglang.launch_server", "--model-path", model_path(), "--port", free_port()]
    env = cpu_environment(**variables)
    env["PYTHONPATH"] = f"{first_on_path}:{env['PYTHONPATH']}"
    return run(PYTHON, *command, "--device", "cpu", *flags, env=env)


def test_what_cannot_work_is_refused_by_name():
    result = run(
        PYTHON, "-c", CHECK_EACH, "--tp-size 2 --ep-size 2", *REFUSED, env=cpu_environment()
    )
    allowed, *messages = json.loads(result.stdout.splitlines()[-1])
    assert allowed is None
    for flags, message in zip(REFUSED, messages, strict=True):
        assert flags.split()[0] in message


def test_each_declared_patch_is_placed_and_each_real_flag_is_reviewed():
    result = run(PYTHON, "-c", LIST_HOOKS_AND_FLAGS, env=cpu_environment())
    assert result.returncode == 0, result.stderr
    placed, flags = json.loads(result.stdout.splitlines()[-1])
    declared = [f"sglang_recover.{patch.replacement}" for patch in COUPLING.patches]
    assert sorted(placed) == sorted(declared)
    assert review.recorded(COUPLING, "1.0").unreviewed_flags(flags) == []


def test_the_module_launcher_has_the_flag_and_a_hook_that_fails_stops_the_start(tmp_path):
    # Stands for an SGLang in which one of our targets has moved.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def move():\n"
        "    from sglang_recover import hooks\n"
        "    hook = 'sglang_recover.leftovers.report'\n"
        "    hooks.TARGETS[hook] = 'sglang.srt.entrypoints.http_server.moved'\n"
        "if 'llm_recover.engine.forking.parent' in sys.orig_argv:\n"
        "    os.register_at_fork(after_in_child=move)\n"
    )
    result = launch(tmp_path, "--enable-recover")
    assert result.returncode == 1
    assert "did not apply our hooks on sglang.srt.entrypoints.http_server.moved" in result.stdout
    assert "starting e2" not in result.stderr


def test_an_unsupported_version_is_named(tmp_path):
    (tmp_path / "sglang-0.5.0.dist-info").mkdir()
    (tmp_path / "sglang-0.5.0.dist-info" / "METADATA").write_text("Name: sglang\nVersion: 0.5.0\n")
    result = launch(tmp_path, LLM_RECOVER=1)
    assert result.returncode == 2
    assert "SGLang 0.5.0 is not supported; recovery needs SGLang 1.0.x" in result.stderr
