"""The simulated GPU enforces what other tests rely on, seen through the real client libraries."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from harness.servers import wait_until
from tests.simulated_gpu import B200, H100, Mapping, SimulatedGpu
from tests.simulated_gpu.probe import Probe, ProbeError

MIB = 1 << 20
GRANULE = 2 * MIB
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 1, 2, 3
DEVICE_UNAVAILABLE, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT = 46, 100, 101, 201
ILLEGAL_STATE, NOT_READY = 401, 600
ILLEGAL_ADDRESS, NOT_PERMITTED, NOT_SUPPORTED = 700, 800, 801

CHECKOUT = Path(__file__).resolve().parents[2]
IMPORT_DRIVER = "from tests.simulated_gpu.driver_calls import *"
INITIALIZE = f"{IMPORT_DRIVER}; assert status(cu.cuInit(0)) == 0"
WITH_CONTEXT = f"{INITIALIZE}; assert bind_context() == 0"
WITH_NVML = "import pynvml as nvml; nvml.nvmlInit()"


def stored_bytes(gpu):
    return sum(file.stat().st_blocks * 512 for file in gpu.state_dir.rglob("*"))


def probe_env(gpu):
    return {**gpu.env, "PYTHONPATH": str(CHECKOUT)}


@pytest.fixture
def gpu(tmp_path, request):
    return SimulatedGpu(tmp_path, **getattr(request, "param", {}))


def on_gpu(**options):
    return pytest.mark.parametrize("gpu", [options], indirect=True, ids=[",".join(options)])


@pytest.fixture
def start(gpu):
    probes = []

    def start(setup=WITH_CONTEXT, pass_fds=(), wrapper=(), **env):
        probe = Probe({**probe_env(gpu), **env}, pass_fds, wrapper)
        probes.append(probe)
        probe(setup)
        return probe

    yield start
    for probe in probes:
        probe.kill()


@pytest.fixture
def export_to_test(start):
    """Starts a process with one granule that reads b"weights", and receives its descriptor."""
    descriptors = []

    def export_to_test():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            exporter = start(pass_fds=[theirs.fileno()])
            exporter("handle = create(); address = mapped(handle); write(address, b'weights')")
            exporter(f"import socket; channel = socket.socket(fileno={theirs.fileno()})")
            exporter("socket.send_fds(channel, [b'.'], [export(handle)])")
            _, [fd], _, _ = socket.recv_fds(ours, 1, 1)
        descriptors.append(os.fdopen(fd, "rb"))
        return exporter, descriptors[-1]

    yield export_to_test
    for descriptor in descriptors:
        descriptor.close()


class TestDevices:
    def test_processes_that_never_use_cuda_leave_no_trace(self, gpu):
        before = set(gpu.state_dir.rglob("*"))
        shell = subprocess.run(["/bin/sh", "-c", "echo hi"], env=gpu.env, capture_output=True)
        assert (shell.returncode, shell.stdout, shell.stderr) == (0, b"hi\n", b"")
        assert set(gpu.state_dir.rglob("*")) == before

    def test_vmm_needs_init_and_transfers_need_a_context(self, gpu, start):
        probe = start(IMPORT_DRIVER)
        assert probe("try_create()") == NOT_INITIALIZED
        probe("cu.cuInit(0); address = mapped(create())")
        assert probe("write(address, b'x')") == INVALID_CONTEXT
        assert probe("status(cu.cuMemsetD8(address, 0, 1))") == INVALID_CONTEXT
        assert gpu.used_bytes() == GRANULE

        assert probe("bind_context(), write(address, b'x')") == (0, 0)
        assert gpu.used_bytes() == GRANULE + gpu.context_bytes
        probe("from concurrent.futures import ThreadPoolExecutor as Pool")
        assert probe("Pool().submit(write, address, b'x').result()") == INVALID_CONTEXT

    def test_a_forked_child_cannot_use_its_parents_cuda(self, start):
        probe = start()
        probe("import os\nif os.fork() == 0: os._exit(try_create())")
        assert probe("os.waitstatus_to_exitcode(os.wait()[1])") == NOT_INITIALIZED

    @pytest.mark.parametrize("visible", ["1,0", "{1},{0}"])
    def test_visible_devices_reorder_cuda_but_not_nvml(self, gpu, start, visible):
        probe = start(INITIALIZE, CUDA_VISIBLE_DEVICES=visible.format(*gpu.uuids))
        probe("import uuid; ids = [value(cu.cuDeviceGetUuid(i)).bytes for i in (0, 1)]")
        assert probe("[f'GPU-{uuid.UUID(bytes=id)}' for id in ids]") == gpu.uuids[::-1]
        probe("create(device=0)")
        assert (gpu.used_bytes(0), gpu.used_bytes(1)) == (0, GRANULE)

        probe(f"{WITH_NVML}; devices = map(nvml.nvmlDeviceGetHandleByIndex, (0, 1))")
        assert probe("[nvml.nvmlDeviceGetUUID(device) for device in devices]") == gpu.uuids

    @on_gpu(card=B200, integrated=True)
    def test_cuda_and_nvml_describe_the_chosen_card(self, start):
        probe = start(f"{INITIALIZE}; {WITH_NVML}; device = nvml.nvmlDeviceGetHandleByIndex(0)")
        attribute = (
            "value(cu.cuDeviceGetAttribute(cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_{}, 0))"
        )
        assert probe(attribute.format("COMPUTE_CAPABILITY_MAJOR")) == 10
        assert probe(attribute.format("INTEGRATED")) == 1
        assert probe("value(cu.cuDeviceTotalMem(0))") == B200.memory_bytes
        assert probe("nvml.nvmlDeviceGetCudaComputeCapability(device)") == (10, 0)
        assert probe("nvml.nvmlDeviceGetName(device)") == B200.name

    @on_gpu(mig=True)
    def test_with_mig_cuda_has_the_instance_and_nvml_its_parent(self, gpu, start):
        instance = gpu.instance_uuids[1]
        probe = start(f"{WITH_CONTEXT}; {WITH_NVML}; import uuid", CUDA_VISIBLE_DEVICES=instance)
        assert probe("f'MIG-{uuid.UUID(bytes=value(cu.cuDeviceGetUuid(0)).bytes)}'") == instance
        probe(f"instance = nvml.nvmlDeviceGetHandleByUUID({instance!r})")
        probe("parent = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)")
        assert probe("nvml.nvmlDeviceGetUUID(parent)") == gpu.uuids[1]
        slot = "nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, {}))"
        assert probe(slot.format(1)) == instance
        with pytest.raises(ProbeError, match="NotFound"):
            probe(slot.format(0))

        probe(
            "events = nvml.nvmlEventSetCreate(); nvml.nvmlDeviceRegisterEvents(parent, 8, events)"
        )
        probe("write(reserve(), b'page fault')")
        assert probe("nvml.nvmlEventSetWait_v2(events, 10).gpuInstanceId") == gpu.MIG_INSTANCE_ID

    def test_the_compute_mode_limits_contexts(self, gpu, start):
        gpu.set_compute_mode(3)
        gpu.set_compute_mode(2, device=1)
        first, second = start(), start(INITIALIZE)
        retain = "[status(cu.cuDevicePrimaryCtxRetain(device)) for device in (0, 1)]"
        assert second(retain) == [DEVICE_UNAVAILABLE, DEVICE_UNAVAILABLE]
        first.kill()
        assert second(retain) == [0, DEVICE_UNAVAILABLE]

    def test_no_visible_device(self, start):
        assert start(IMPORT_DRIVER, CUDA_VISIBLE_DEVICES="")("status(cu.cuInit(0))") == NO_DEVICE


class TestVirtualMemory:
    def test_misuse_is_refused(self, start):
        probe = start()
        probe("size = 2 * GRANULE; handle = create(size); private = create(exportable=False)")
        probe("empty = reserve(size); taken = mapped(handle, size); small = reserve()")
        probe("released = create(); cu.cuMemRelease(released); None")
        misuses = [
            "try_create(GRANULE + 4096)",
            "status(cu.cuMemAddressReserve(4096, 0, 0, 0))",
            "status(cu.cuMemAddressReserve(GRANULE, 3, 0, 0))",
            "map_at(empty, handle, GRANULE)",
            "map_at(empty, handle, GRANULE, offset=GRANULE)",
            "map_at(empty + 4096, private)",
            "map_at(small, handle, size)",
            "map_at(taken + GRANULE, private)",
            "map_at(GRANULE, private)",
            "map_at(empty, released)",
            "set_access(empty, READ)",
            "unmap(empty)",
            "unmap(taken, GRANULE)",
            "status(cu.cuMemAddressFree(taken, size))",
            "status(cu.cuMemAddressFree(empty, GRANULE))",
            "status(cu.cuMemRelease(released))",
            "status(cu.cuMemExportToShareableHandle(private, FD_TYPE, 0))",
            "status(cu.cuMemImportFromShareableHandle(0, FD_TYPE))",
        ]
        assert {call: probe(call) for call in misuses} == dict.fromkeys(misuses, INVALID_VALUE)
        assert probe("unmap(taken, size), status(cu.cuMemAddressFree(taken, size))") == (0, 0)

    def test_memory_lives_until_its_last_handle_and_mapping_are_gone(self, gpu, start):
        probe = start(INITIALIZE)
        address = probe("handle = create(); address = reserve(); map_at(address, handle); address")
        assert gpu.mappings(probe.pid) == [Mapping(address, GRANULE, "none")]
        probe("cu.cuMemRelease(handle); set_access(address, READ)")
        assert gpu.mappings(probe.pid) == [Mapping(address, GRANULE, "read")]
        assert gpu.used_bytes() == GRANULE
        probe("unmap(address)")
        assert (gpu.mappings(probe.pid), gpu.used_bytes()) == ([], 0)

    @on_gpu(card=H100)
    def test_fresh_memory_is_junk_and_large_pools_stay_sparse(self, gpu, start):
        probe = start()
        probe("size = 70 << 30; pool = mapped(create(size), size)")
        assert stored_bytes(gpu) < 16 * MIB
        assert all(probe("read(pool, 8) + read(pool + GRANULE, 8) + read(pool + size - 8, 8)"))
        probe("status(cu.cuMemsetD8(pool + 1, 0, size - 1))")
        assert not any(probe("read(pool + 1, 8) + read(pool + size - 8, 8)"))
        assert all(probe("read(pool, 1)"))
        assert stored_bytes(gpu) < 16 * MIB

    def test_copies_cross_mappings_and_honour_pitch(self, start):
        probe = start()
        probe(
            dedent("""
            base = reserve(2 * GRANULE)
            map_at(base, create()), map_at(base + GRANULE, create())
            set_access(base, READ_WRITE, 2 * GRANULE)
            seam, other = base + GRANULE - 3, int(value(cu.cuMemAlloc(16)))
            write(other, b"abcdef"), cu.cuMemcpyDtoD(seam, other, 6)
            copy = cu.CUDA_MEMCPY2D()
            copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
            copy.srcDevice, copy.srcPitch, copy.dstDevice, copy.dstPitch = seam, 3, other, 2
            copy.WidthInBytes, copy.Height = 2, 2
            assert status(cu.cuMemcpy2D(copy)) == 0
            """)
        )
        assert probe("read(seam, 6), read(other, 4)") == (b"abcdef", b"abde")

    def test_unmap_is_refused_until_launched_work_is_awaited(self, start):
        probe = start()
        probe("first, second = (value(cu.cuStreamCreate(1)) for _ in range(2))")
        probe("event = value(cu.cuEventCreate(0))")
        for wait in [
            "cu.cuCtxSynchronize()",
            "cu.cuStreamSynchronize(first)",
            "cu.cuEventRecord(event, first); cu.cuEventSynchronize(event)",
            "cu.cuEventRecord(event, first); cu.cuStreamWaitEvent(second, event, 0);"
            "cu.cuStreamSynchronize(second)",
        ]:
            probe("address = mapped(create()); status(cu.cuMemsetD8Async(address, 1, 8, first))")
            assert probe("cu.cuStreamSynchronize(second); unmap(address)") == NOT_PERMITTED
            assert probe(f"{wait}; unmap(address)") == 0

    def test_work_older_than_a_mapping_does_not_block_its_unmap(self, start):
        probe = start()
        probe("older = mapped(create()); status(cu.cuMemsetD8(older, 1, 8))")
        assert probe("unmap(mapped(create())), unmap(older)") == (0, NOT_PERMITTED)

    @pytest.mark.parametrize(
        "access",
        [
            "write(mapped(handle, access=READ), b'garbage')",
            "status(cu.cuMemsetD8(mapped(handle, access=READ), 0, 8))",
            "status(cu.cuMemsetD8(mapped(handle), 0, GRANULE + 1))",
            "address = reserve(); map_at(address, handle); write(address, b'garbage')",
            "address = mapped(handle); unmap(address); write(address, b'garbage')",
        ],
    )
    def test_an_illegal_write_breaks_only_the_writer(self, start, export_to_test, access):
        exporter, memory = export_to_test()
        importer = start(pass_fds=[memory.fileno()])
        importer(f"handle = import_fd({memory.fileno()})")
        assert importer(access) == ILLEGAL_ADDRESS
        assert importer("status(cu.cuCtxSynchronize()), try_create()") == (ILLEGAL_ADDRESS,) * 2
        assert exporter("read(address, 7)") == b"weights"

    def test_the_cpu_cannot_dereference_a_device_address(self, start):
        probe = start()
        probe("import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
        with pytest.raises(ProbeError, match=f"status {-signal.SIGSEGV}"):
            probe("ctypes.string_at(mapped(create()), 1)")


class TestSharingAndAccounting:
    def test_a_descriptor_alone_keeps_memory_alive(self, gpu, start, export_to_test):
        exporter, memory = export_to_test()
        exporter("cu.cuCtxSynchronize(); unmap(address); status(cu.cuMemRelease(handle))")
        exporter.kill()
        assert gpu.used_bytes() == GRANULE

        earlier = start(pass_fds=[memory.fileno()])
        earlier(f"for _ in range(3): cu.cuMemRelease(import_fd({memory.fileno()}))")
        earlier(f"import_fd({memory.fileno()})")
        earlier.kill()
        assert gpu.used_bytes() == GRANULE

        importer = start(pass_fds=[memory.fileno()])
        assert importer(f"read(mapped(import_fd({memory.fileno()})), 7)") == b"weights"
        assert gpu.used_bytes() == GRANULE + gpu.context_bytes
        memory.close()
        importer.kill()
        assert gpu.used_bytes() == 0

    def test_memory_of_a_hidden_device_cannot_be_imported(self, start, export_to_test):
        _, memory = export_to_test()
        importer = start(pass_fds=[memory.fileno()], CUDA_VISIBLE_DEVICES="1")
        call = f"status(cu.cuMemImportFromShareableHandle({memory.fileno()}, FD_TYPE))"
        assert importer(call) == INVALID_DEVICE

    def test_a_tenant_causes_out_of_memory_and_sets_the_peak(self, gpu, start):
        probe = start(INITIALIZE)
        with gpu.hold(gpu.memory_bytes - GRANULE):
            assert probe("try_create(), try_create()") == (0, OUT_OF_MEMORY)
        assert (gpu.used_bytes(), gpu.peak_bytes()) == (GRANULE, gpu.memory_bytes)
        gpu.reset_peak()
        assert (gpu.peak_bytes(0), gpu.peak_bytes(1)) == (GRANULE, 0)

    def test_only_the_memory_of_the_dead_is_reclaimed_late(self, gpu, start):
        delay = 0.5
        gpu.set_reclaim_delay(delay)
        probe = start(INITIALIZE)
        probe("create(); status(cu.cuMemRelease(create()))")
        assert gpu.used_bytes() == GRANULE

        killed_at = time.monotonic()
        probe.kill()
        while gpu.used_bytes() and time.monotonic() < killed_at + 30:
            time.sleep(0.01)
        assert gpu.used_bytes() == 0
        assert time.monotonic() - killed_at > 0.9 * delay


class TestFaults:
    def test_a_fault_skips_repeats_and_is_counted(self, gpu, start):
        probe = start()
        gpu.fail("cuMemCreate", skip=1, times=2)
        assert probe("[try_create() for _ in range(4)]") == [0, OUT_OF_MEMORY, OUT_OF_MEMORY, 0]
        assert gpu.calls(probe.pid)["cuMemCreate"] == 4

    def test_a_fault_can_target_one_process_and_be_cleared(self, gpu, start):
        victim, bystander = start(), start()
        gpu.fail("cuMemAlloc", error=NOT_PERMITTED, times=9, pid=victim.pid)
        allocate = "status(cu.cuMemAlloc(1))"
        assert (bystander(allocate), victim(allocate)) == (0, NOT_PERMITTED)
        gpu.clear_faults()
        assert victim(allocate) == 0


class TestCheckpoints:
    @pytest.fixture
    def step(self, start):
        caller = start(INITIALIZE)
        return lambda name, pid, arguments=None: caller(f"step({name!r}, {pid}, {arguments})")

    def test_each_step_needs_its_state(self, gpu, start, step):
        pid = start().pid
        for state, allowed, next_step in [
            ("running", {"Lock"}, "Lock"),
            ("locked", {"Checkpoint", "Unlock"}, "Checkpoint"),
            ("checkpointed", {"Restore"}, "Restore"),
            ("locked", {"Checkpoint", "Unlock"}, "Unlock"),
        ]:
            for name in {"Lock", "Checkpoint", "Restore", "Unlock"} - allowed:
                assert step(name, pid) == ILLEGAL_STATE
            assert (gpu.process_state(pid), step(next_step, pid)) == (state, 0)
        assert gpu.checkpoint_calls()[-1] == ("unlock", pid, 0)
        assert (gpu.process_state(os.getpid()), step("Lock", os.getpid())) == (
            None,
            NOT_INITIALIZED,
        )

    def test_calls_block_from_lock_to_unlock(self, gpu, start, step):
        probe = start()
        probe("from concurrent.futures import ThreadPoolExecutor as Pool, wait")
        step("Lock", probe.pid)
        assert not probe("call = Pool().submit(try_create); len(wait([call], 0.05).done)")
        step("Unlock", probe.pid)
        assert probe("call.result()") == 0

    def test_a_lock_that_times_out_leaves_the_process_running(self, gpu, start):
        probe, caller = start(), start(INITIALIZE)
        gpu.hang("cuMemCreate")
        probe("from concurrent.futures import ThreadPoolExecutor as Pool")
        probe("call = Pool().submit(try_create)")
        wait_until(lambda: "cuMemCreate" in gpu.calls(probe.pid))
        caller("arguments = cu.CUcheckpointLockArgs(); arguments.timeoutMs = 20")
        assert caller(f"step('Lock', {probe.pid}, arguments)") == NOT_READY
        gpu.clear_faults()
        assert (probe("call.result()"), gpu.process_state(probe.pid)) == (0, "running")

    def test_shared_memory_must_be_gone_first(self, gpu, start, step, export_to_test):
        exporter, memory = export_to_test()
        importer = start(pass_fds=[memory.fileno()])
        importer(f"import os; handle = import_fd({memory.fileno()}); address = mapped(handle)")
        importer(f"os.close({memory.fileno()})")
        keeper = start(pass_fds=[memory.fileno()])
        for probe, remedies in [
            (importer, ["status(cu.cuMemRelease(handle))", "unmap(address)"]),
            (keeper, [f"import os; os.close({memory.fileno()})"]),
        ]:
            for remedy in remedies:
                results = [step(name, probe.pid) for name in ("Lock", "Checkpoint", "Unlock")]
                assert results == [0, NOT_SUPPORTED, 0]
                probe(remedy)
            assert [step(name, probe.pid) for name in ("Lock", "Checkpoint")] == [0, 0]
        assert [step(name, exporter.pid) for name in ("Lock", "Checkpoint")] == [0, NOT_SUPPORTED]

    def test_a_checkpointed_process_holds_no_file_of_its_own(self, gpu, start, step):
        probe = start()
        probe("pool = mapped(create(1 << 30), 1 << 30); write(pool + 12345, b'kept')")
        mappings = gpu.mappings(probe.pid)
        step("Lock", probe.pid), step("Checkpoint", probe.pid)
        process = psutil.Process(probe.pid)
        held = {file.path for file in process.open_files() + process.memory_maps()}
        assert {path for path in held if str(gpu.state_dir) in path} == {f"{gpu.state_dir}/machine"}
        assert (gpu.used_bytes(), list(gpu.state_dir.glob("holders/*/*"))) == (0, [])
        assert process.memory_info().rss < 256 * MIB

        step("Restore", probe.pid), step("Unlock", probe.pid)
        assert probe("read(pool + 12344, 6)") == b"\0kept\0"
        assert (gpu.mappings(probe.pid), gpu.calls(probe.pid)["cuMemCreate"]) == (mappings, 1)

    def test_a_device_map_lists_every_device(self, gpu, start, step):
        pid = start(CUDA_VISIBLE_DEVICES="0").pid
        step("Lock", pid), step("Checkpoint", pid)
        assert step("Restore", pid, "moving((0, 1))") == INVALID_VALUE
        assert step("Restore", pid, "moving((0, 1), (1, 1))") == INVALID_VALUE
        gpu.set_driver_version("575.57")
        assert step("Restore", pid, "moving((0, 1), (1, 0))") == NOT_SUPPORTED
        gpu.set_driver_version("580.1")
        assert step("Restore", pid, "moving((0, 1), (1, 0))") == 0
        assert (gpu.used_bytes(0), gpu.used_bytes(1)) == (0, gpu.context_bytes)

    def test_equal_pids_in_other_namespaces_are_told_apart(self, gpu, start, step):
        unshare = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            pytest.skip("needs the right to create namespaces")
        probes = [start(wrapper=unshare), start(wrapper=unshare)]
        pids = [psutil.Process(probe.pid).children()[0].pid for probe in probes]
        gpu.fail("cuMemCreate", pid=pids[1])
        assert [probe("try_create()") for probe in probes] == [0, OUT_OF_MEMORY]
        probes[0]("mapped(create())")
        assert [len(gpu.mappings(pid)) for pid in pids] == [1, 0]
        assert [gpu.calls(pid)["cuMemCreate"] for pid in pids] == [2, 1]

        users = "nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByIndex(0))"
        assert start(WITH_NVML)(f"{{user.pid for user in {users}}}") == set(pids)
        step("Lock", pids[1]), step("Checkpoint", pids[1])
        assert [gpu.process_state(pid) for pid in pids] == ["running", "checkpointed"]


class TestNvml:
    def test_health(self, gpu, start):
        probe = start(f"{WITH_NVML}; device = nvml.nvmlDeviceGetHandleByIndex(1)")
        gpu.set_ecc_errors(2, corrected=9, device=1)
        gpu.set_remapped_rows(3, 4, failed=True, device=1)
        assert probe("[nvml.nvmlDeviceGetTotalEccErrors(device, i, 0) for i in (0, 1)]") == [9, 2]
        assert probe("nvml.nvmlDeviceGetRemappedRows(device)") == (3, 4, 0, 1)
        gpu.lose(1)
        with pytest.raises(ProbeError, match="GpuIsLost"):
            probe("nvml.nvmlDeviceGetRemappedRows(device)")

    def test_memory_and_processes(self, gpu, start):
        user = start()
        probe = start(f"{WITH_NVML}; device = nvml.nvmlDeviceGetHandleByUUID({gpu.uuids[0]!r})")
        assert probe("nvml.nvmlDeviceGetMemoryInfo(device).used") == gpu.context_bytes
        pids = "[process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(device)]"
        assert probe(pids) == [user.pid]
        user.kill()
        assert probe(pids) == []

    def test_xids_reach_only_earlier_registrations_for_their_device(self, gpu, start):
        probe = start(f"{WITH_NVML}; events = nvml.nvmlEventSetCreate()")
        gpu.raise_xid(13)
        probe("nvml.nvmlDeviceRegisterEvents(nvml.nvmlDeviceGetHandleByIndex(0), 8, events)")
        gpu.raise_xid(79, device=1)
        gpu.raise_xid(48)
        start()("write(reserve(), b'page fault')")
        next_xid = "nvml.nvmlEventSetWait_v2(events, 10).eventData"
        assert [probe(next_xid), probe(next_xid)] == [48, 31]
        with pytest.raises(ProbeError, match="Timeout"):
            probe(next_xid)
