"""With our flag, an engine's program becomes the supervisor before it imports the engine."""

import sys

import pytest

from harness.servers import BIN, environment, run
from llm_recover import early

VLLM = "--plugin recover", "vllm.entrypoints.openai.api_server"


@pytest.mark.parametrize(
    ("command", "variables", "hands_over"),
    [
        ("python /bin/vllm serve m --plugin recover", {}, True),
        ("python /bin/vllm serve --plugin=recover m", {}, True),
        ("python -m vllm.entrypoints.openai.api_server --plugin recover", {}, True),
        ("python /bin/vllm serve m --plugin other", {}, False),
        ("python /bin/vllm serve m --plugin recover --help=all", {}, False),
        ("python /bin/vllm bench --plugin recover", {}, False),
        ("python /bin/vllm serve m --plugin recover", {"LLM_RECOVER_ENGINE_ID": "e1"}, False),
        ("python /bin/vllm serve m --plugin recover", {"LLM_RECOVER": "Off"}, False),
    ],
)
def test_only_a_serve_command_with_the_flag_is_taken(command, variables, hands_over, monkeypatch):
    words = command.split()
    monkeypatch.setattr(sys, "orig_argv", words)
    monkeypatch.setattr(sys, "argv", words[2:] if words[1] == "-m" else words[1:])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    handed_over = []
    monkeypatch.setattr(early, "become_supervisor", handed_over.append)
    early.hand_over_if_asked(*VLLM)
    assert bool(handed_over) == hands_over


def test_the_installed_program_has_not_imported_its_engine_by_then():
    command = BIN / "vllm", "serve", "m", "--plugin", "recover", "--recover-shadows", "many"
    result = run(*command, env=environment(PYTHONPROFILEIMPORTTIME=1))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert "llm_recover.supervisor.main" in imported
    assert not {"vllm", "torch"} & imported
