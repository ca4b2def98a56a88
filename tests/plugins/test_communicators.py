"""What each plugin asks of its ranks' communicators, for snapshots of several GPUs."""

import ast

import pytest

from llm_recover.contract.communicators import Communicators
from llm_recover.contract.plugin import plugin_for
from llm_recover.coupling.declaration import package_directory
from llm_recover.errors import UsageError


def communicators(engine, flags, is_on=True):
    command = [engine, "serve", "m", *flags.split()]
    return plugin_for(command).describe(command).communicators_for(is_on)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_nothing_changes_for_one_gpu_or_without_the_option(engine):
    assert communicators(engine, "") == Communicators()
    assert communicators(engine, "--tensor-parallel-size 2", is_on=False) == Communicators()


@pytest.mark.parametrize(
    ("engine", "flags", "needs_job"),
    [
        ("vllm", "-tp 2", False),
        ("vllm", "-tp 2 -ep", True),
        ("vllm", "--data-parallel-size=2", True),
        ("vllm", "-pp 2", True),
        ("sglang", "--tp 2", True),
        ("sglang", "--dp-size 2", True),
    ],
)
def test_ranks_that_cannot_suspend_their_communicators_run_in_a_job(engine, flags, needs_job):
    found = communicators(engine, flags)
    assert found.needs_job == needs_job
    assert found.environment["NCCL_CUMEM_ENABLE"] == ("0" if needs_job else "1")


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--no-disable-custom-all-reduce"),
        ("vllm", "--all2all-backend deepep_low_latency -ep"),
        ("sglang", "--enable-symm-mem"),
        ("sglang", "--moe-a2a-backend deepep"),
    ],
)
def test_a_conflicting_flag_is_named(engine, flags):
    with pytest.raises(UsageError, match=f"cannot be combined with {flags.split()[0]}"):
        communicators(engine, f"--tensor-parallel-size 2 {flags}")


def test_a_conflicting_variable_is_named_and_an_agreeing_one_passes(monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "True")
    assert communicators("vllm", "-tp 2").environment["NCCL_IB_DISABLE"] == "1"
    monkeypatch.setenv("NCCL_NVLS_ENABLE", "1")
    with pytest.raises(UsageError, match=r"NCCL_NVLS_ENABLE=1 \(it needs 0\)"):
        communicators("vllm", "-tp 2")


def test_vllm_requires_no_more_for_its_own_checkpoints():
    source = (package_directory("vllm") / "v1/executor/cuda_checkpoint_executor.py").read_text()
    dictionaries = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Dict)]
    required = {}
    for node in sorted(dictionaries, key=lambda node: node.lineno):  # the later is for suspension
        for name, value in zip(node.keys, node.values, strict=True):
            if isinstance(value, ast.Constant) and getattr(name, "value", "").isupper():
                required[name.value] = value.value
    for only_without_suspension in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"):
        del required[only_without_suspension]
    assert required.items() <= communicators("vllm", "-tp 2").environment.items()
