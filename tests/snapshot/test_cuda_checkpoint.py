"""Checkpoints and restores of CUDA state, on the simulated GPU."""

import asyncio
import os
import platform
import signal
import subprocess
import sys
import time

import psutil
import pytest

from harness.servers import environment, wait_until
from llm_recover.errors import DeviceError, UsageError
from llm_recover.snapshot.process import cuda, cuda_driver
from llm_recover.snapshot.process.cuda import Gpus
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.probe import Probe

GRANULE = 2 << 20
TIMEOUT = 20
ENGINE = """
from tests.simulated_gpu.driver_calls import *
cu.cuInit(0), bind_context()
address = mapped(create())
assert write(address, b"state") == 0
"""


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Children of this process get the simulated driver."""
    gpu = SimulatedGpu(tmp_path, devices=3)
    for name, value in {**gpu.env, "CUDA_VISIBLE_DEVICES": "0"}.items():
        monkeypatch.setenv(name, value)
    yield gpu
    wait_until(lambda: not driver_children())


@pytest.fixture
def start(gpu):
    probes = []

    def start(code=ENGINE):
        probes.append(Probe(environment(**gpu.env, CUDA_VISIBLE_DEVICES=0)))
        probes[-1](code)
        return probes[-1]

    yield start
    for probe in probes:
        probe.kill()


@pytest.fixture
def engines(start):
    return [start(), start()]


@pytest.fixture
def pids(engines):
    return [engine.pid for engine in engines]


def driver_children():
    children = psutil.process_iter(["ppid", "cmdline"])
    return [
        child.pid
        for child in children
        if child.info["ppid"] == os.getpid()
        and cuda_driver.__file__ in (child.info["cmdline"] or [])
    ]


def steps(gpu):
    return [(call.step, call.pid) for call in gpu.checkpoint_calls()]


def states(gpu, pids):
    return [gpu.process_state(pid) for pid in pids]


def machine(visible, installed="abcd", driver="580.65.06", model="H100"):
    return Gpus(driver, list(visible), [model] * len(visible), list(installed))


class TestDescription:
    async def test_visible_gpus_are_in_cuda_order(self, gpu, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
        gpu.set_driver_version("595.1.2")
        assert await cuda.describe_gpus() == Gpus(
            "595.1.2", [gpu.uuids[2], gpu.uuids[0]], ["Simulated GPU (4096 MiB)"] * 2, gpu.uuids
        )

    async def test_no_visible_gpu(self, gpu, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert await cuda.describe_gpus() == Gpus("", [], [], [])

    async def test_a_lost_gpu_is_left_out(self, gpu):
        gpu.lose(1)
        assert (await cuda.describe_gpus()).installed == [gpu.uuids[0], gpu.uuids[2]]

    async def test_a_broken_driver_is_not_taken_for_a_missing_one(self, gpu):
        gpu.fail("cuInit", error=999)
        with pytest.raises(DeviceError, match="cuInit returned 999"):
            await cuda.describe_gpus()

    async def test_without_a_driver_no_child_is_started(self, monkeypatch):
        monkeypatch.setattr(cuda_driver, "CUDA", "libabsent.so.1")
        monkeypatch.delattr(subprocess, "Popen")
        assert await cuda.describe_gpus() == Gpus("", [], [], [])
        assert await cuda.checkpoint([os.getpid()], TIMEOUT) == []
        await cuda.restore([], {}, TIMEOUT)

    def test_it_imports_neither_torch_nor_the_bindings(self):
        code = f"import sys, {cuda.__name__}; print(*sys.modules)"
        modules = subprocess.check_output(
            [sys.executable, "-c", code], env=environment(), text=True
        )
        assert not {"torch", "cuda", "pynvml"} & set(modules.split())

    @pytest.mark.parametrize(("cpu", "oldest"), [("x86_64", 570), ("aarch64", 595)])
    def test_old_drivers_are_refused(self, monkeypatch, cpu, oldest):
        monkeypatch.setattr(platform, "machine", lambda: cpu)
        cuda.require_checkpoint_support(Gpus("", [], [], []))
        cuda.require_checkpoint_support(machine("a", driver=f"{oldest}.0"))
        with pytest.raises(UsageError, match=f"{oldest} or newer.*upgrade"):
            cuda.require_checkpoint_support(machine("a", driver=f"{oldest - 5}.99.01"))


class TestDeviceMap:
    @pytest.mark.parametrize(
        ("captured", "now", "places"),
        [
            (machine("ab"), machine("ab", driver="570.1"), ""),
            (machine("", ""), machine("", ""), ""),
            (machine("a"), machine("c"), "cbad"),
            (machine("ab"), machine("ba"), "bacd"),
            (machine("ab"), machine("bc"), "bcad"),
            (machine("b"), machine("z", "wxyz"), "wzxy"),
        ],
    )
    def test_ordinals_keep_their_meaning_and_every_gpu_gets_a_place(self, captured, now, places):
        assert cuda.device_map(captured, now) == dict(zip("abcd", places, strict=False))

    @pytest.mark.parametrize(
        ("now", "reason"),
        [
            (machine("b", driver="575.57"), "needs NVIDIA driver 580"),
            (machine("b", model="A100"), "captured on H100, and this is A100"),
            (machine("ab"), "this is H100, H100"),
            (machine("", "", driver=""), "this is no GPU"),
            (machine("x", "xy"), "with 4 GPUs, and this one has 2"),
        ],
    )
    def test_impossible_moves_say_why(self, now, reason):
        with pytest.raises(DeviceError, match=reason):
            cuda.device_map(machine("a"), now)


class TestCheckpointAndRestore:
    async def test_every_process_ends_a_step_before_the_next_begins(
        self, gpu, start, engines, pids
    ):
        bystander = start("import os")
        used = gpu.used_bytes()
        assert await cuda.checkpoint([pids[0], bystander.pid, pids[1]], TIMEOUT) == pids
        assert (states(gpu, pids), gpu.used_bytes()) == (["checkpointed"] * 2, 0)

        await cuda.restore(pids, {}, TIMEOUT)
        order = ["lock", "checkpoint", "restore", "unlock"]
        assert steps(gpu) == [(step, pid) for step in order for pid in pids]
        assert [engine("read(address, 5)") for engine in engines] == [b"state"] * 2
        assert gpu.used_bytes() == used
        assert gpu.calls(os.getpid()) == {}

    async def test_restoring_on_another_gpu(self, gpu, start, monkeypatch):
        engine = start()
        captured = await cuda.describe_gpus()
        await cuda.checkpoint([engine.pid], TIMEOUT)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
        moves = cuda.device_map(captured, await cuda.describe_gpus())
        await cuda.restore([engine.pid], moves, TIMEOUT)
        assert engine("read(address, 5)") == b"state"
        assert [gpu.used_bytes(device) for device in range(3)] == [
            0,
            0,
            gpu.context_bytes + GRANULE,
        ]

    async def test_a_failed_checkpoint_leaves_every_process_running(self, gpu, engines, pids):
        for inject, step, complaint in [
            (gpu.fail, "lock", "CUDA_ERROR_OUT_OF_MEMORY.*state is running"),
            (gpu.fail, "checkpoint", "CUDA_ERROR_OUT_OF_MEMORY.*state is locked"),
            (gpu.pretend, "lock", "reported success, but its state is running"),
            (gpu.pretend, "checkpoint", "reported success, but its state is locked"),
        ]:
            inject(f"cuCheckpointProcess{step.title()}", pid=pids[1])
            with pytest.raises(DeviceError, match=f"{step} pid {pids[1]}: .*{complaint}"):
                await cuda.checkpoint(pids, TIMEOUT)
            assert states(gpu, pids) == ["running"] * 2
            assert [engine("read(address, 5)") for engine in engines] == [b"state"] * 2

    async def test_a_process_that_cannot_be_resumed_is_named(self, gpu, pids):
        gpu.fail("cuCheckpointProcessCheckpoint", pid=pids[1])
        gpu.fail("cuCheckpointProcessRestore", pid=pids[0])
        with pytest.raises(DeviceError, match=f"pid {pids[0]} could not be resumed .*checkpointed"):
            await cuda.checkpoint(pids, TIMEOUT)
        assert states(gpu, pids) == ["checkpointed", "running"]

    async def test_an_old_driver_is_not_taken_for_a_process_without_cuda(self, gpu, start):
        gpu.set_driver_version("565.57")
        with pytest.raises(DeviceError, match="CUDA_ERROR_NOT_SUPPORTED"):
            await cuda.checkpoint([start().pid], TIMEOUT)

    async def test_a_stopped_process_or_a_hung_driver_costs_the_deadline(self, gpu, pids):
        began = time.monotonic()
        gpu.hang("cuCheckpointProcessCheckpoint", pid=pids[1])
        with pytest.raises(DeviceError, match=f"checkpoint pid {pids[1]}: .* within 1 s"):
            await cuda.checkpoint(pids, 1)
        assert states(gpu, pids) == ["running"] * 2

        os.kill(pids[1], signal.SIGSTOP)
        with pytest.raises(DeviceError, match=f"lock pid {pids[1]}: "):
            await cuda.checkpoint(pids, 1)
        assert states(gpu, pids) == ["running"] * 2
        assert time.monotonic() - began < 6

    @pytest.mark.parametrize("ending", ["cancelled", "child killed"])
    async def test_a_hung_restore_can_be_ended(self, gpu, start, ending):
        pids = await cuda.checkpoint([start().pid], TIMEOUT)
        wait_until(lambda: not driver_children())
        gpu.hang("cuCheckpointProcessRestore")
        task = asyncio.create_task(cuda.restore(pids, {}, 600))
        [child] = await asyncio.to_thread(wait_until, driver_children)
        await asyncio.to_thread(
            wait_until, lambda: "cuCheckpointProcessRestore" in gpu.calls(child)
        )
        if ending == "cancelled":
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        else:
            os.kill(child, signal.SIGKILL)
            with pytest.raises(DeviceError, match=f"restore pid {pids[0]}: .* died"):
                await task
        assert wait_until(lambda: not psutil.pid_exists(child))

    async def test_a_restore_out_of_memory_is_not_retried_and_unlocks_nothing(self, gpu, pids):
        room_for_one = gpu.used_bytes() // 2 + GRANULE
        await cuda.checkpoint(pids, TIMEOUT)
        complaint = f"restore pid {pids[1]}: .*OUT_OF_MEMORY.*state is failed"
        with gpu.hold(gpu.memory_bytes - room_for_one), pytest.raises(DeviceError, match=complaint):
            await cuda.restore(pids, {}, TIMEOUT)
        assert steps(gpu)[4:] == [("restore", pid) for pid in pids]

    @pytest.mark.parametrize(("step", "state"), [("restore", "checkpointed"), ("unlock", "locked")])
    async def test_a_restore_trusts_states_rather_than_statuses(self, gpu, start, step, state):
        pids = await cuda.checkpoint([start().pid], TIMEOUT)
        gpu.pretend(f"cuCheckpointProcess{step.title()}")
        with pytest.raises(DeviceError, match=f"{step} pid {pids[0]}: .*state is {state}"):
            await cuda.restore(pids, {}, TIMEOUT)
