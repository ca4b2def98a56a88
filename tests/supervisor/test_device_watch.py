"""What GPU faults are reported, through the real pynvml on the simulated GPU."""

import pytest

from harness.servers import environment, wait_until
from llm_recover.policy.device_faults import XIDS, Verdict
from tests.simulated_gpu import SimulatedGpu
from tests.simulated_gpu.probe import Probe

PRESERVED, DEGRADED, DOUBTED, INVALID, NEEDS_RESET = Verdict
UNKNOWN_ERROR, DRIVER_NOT_LOADED = 999, 9
DRAIN_AND_RESET = 4
EXPECTED = {
    **dict.fromkeys([13, 31, 43, 45, 63, 92, 154], PRESERVED),
    **dict.fromkeys([32, 48, 74], INVALID),
    **dict.fromkeys([64, 79, 95, 109, 119, 120, 140], NEEDS_RESET),
    **dict.fromkeys([62, 94, 137, 145, 999], DOUBTED),
}

WATCHER = """
import asyncio, logging, sys, threading
from llm_recover.supervisor.devices import watch as device_watch

logged, faults = [], []
device_watch.logger.setLevel(logging.DEBUG)
device_watch.logger.addFilter(lambda record: logged.append(record.levelname))
device_watch._LOOK_INTERVAL_SECONDS = 600
device_watch._WAIT_SECONDS = 0.01
run = asyncio.new_event_loop().run_until_complete
arrived = asyncio.Event()

def on_fault(fault):
    assert threading.current_thread() is threading.main_thread()
    faults.append((fault.device, int(fault.verdict), fault.reason))
    arrived.set()

async def start():
    global watch
    watch = device_watch.DeviceWatch(on_fault)
    await watch.start()

async def take(count):
    await asyncio.sleep(0)
    while len(faults) < count:
        arrived.clear()
        await asyncio.wait_for(arrived.wait(), 20)
    taken, faults[:] = faults[:], []
    return taken
"""


class Watcher(Probe):
    def __init__(self, gpu):
        super().__init__(environment(**gpu.env))
        self.gpu = gpu
        self(WATCHER)

    def start(self):
        self("run(start())")

    def take(self, count=1):
        """At least that many faults, as (device index, verdict, reason)."""
        faults = self(f"run(take({count}))")
        return [(self.gpu.uuids.index(uuid), verdict, why) for uuid, verdict, why in faults]

    def after_a_full_look(self):
        """Looks come one after another, so one has ended once a third has begun."""
        for _ in range(3):
            goal = self.count("nvmlDeviceGetTotalEccErrors") + len(self.gpu.uuids)
            self("watch.look_now()")
            wait_until(lambda goal=goal: self.count("nvmlDeviceGetTotalEccErrors") >= goal)
        return self.take(0)

    def count(self, function):
        return self.gpu.calls(self.pid).get(function, 0)


@pytest.fixture
def gpu(tmp_path):
    return SimulatedGpu(tmp_path)


@pytest.fixture
def watcher(gpu):
    watcher = Watcher(gpu)
    yield watcher
    watcher.kill()


def test_every_xid_on_every_gpu(gpu, watcher):
    assert set(XIDS) < set(EXPECTED)
    watcher.start()
    for device in (0, 1):
        for xid, verdict in EXPECTED.items():
            gpu.raise_xid(xid, device)
            [fault] = watcher.take()
            assert fault[:2] == (device, verdict)
            assert fault[2].startswith(f"XID {xid}: ")
    assert watcher("logged") == []


def test_xid_154_follows_the_recovery_action(gpu, watcher):
    watcher.start()
    gpu.set_recovery_action(2)
    gpu.raise_xid(154)
    assert watcher.take(2) == [
        (0, NEEDS_RESET, "XID 154: the driver asks for a reboot of the node"),
        (0, NEEDS_RESET, "the driver asks for a reboot of the node"),
    ]
    gpu.set_driver_version("550.54")
    gpu.raise_xid(154)
    assert watcher.take() == [(0, DOUBTED, "XID 154: the recovery action changed")]


def test_each_recovery_action_is_reported_once_even_if_it_came_first(gpu, watcher):
    gpu.set_recovery_action(1, device=1)
    watcher.start()
    assert watcher("faults") == [(gpu.uuids[1], NEEDS_RESET, "the driver asks for a GPU reset")]
    watcher.take()
    for action in range(2, 8):
        gpu.set_recovery_action(action, device=1)
        verdict = DEGRADED if action == DRAIN_AND_RESET else NEEDS_RESET
        assert [fault[:2] for fault in watcher.after_a_full_look()] == [(1, verdict)]


def test_only_new_uncorrectable_ecc_errors_count(gpu, watcher):
    gpu.set_ecc_errors(5)
    watcher.start()
    gpu.set_ecc_errors(5, corrected=100)
    assert watcher.after_a_full_look() == []
    gpu.set_ecc_errors(7)
    assert watcher.after_a_full_look() == [(0, INVALID, "new uncorrectable ECC errors: 2")]
    gpu.set_ecc_errors(8)
    gpu.raise_xid(43)
    assert [verdict for _, verdict, _ in watcher.take(2)] == [PRESERVED, INVALID]


def test_it_looks_without_being_asked(gpu, watcher):
    watcher("device_watch._LOOK_INTERVAL_SECONDS = 0.01")
    watcher.start()
    gpu.set_ecc_errors(1, device=1)
    assert [fault[:2] for fault in watcher.take()] == [(1, INVALID)]


def test_unsupported_queries_are_not_faults(gpu, watcher):
    gpu.disable_ecc()
    gpu.set_driver_version("550.54")
    watcher.start()
    assert (watcher.after_a_full_look(), watcher("logged")) == ([], [])


def test_a_lost_gpu_needs_a_reset_and_does_not_hide_the_others(gpu, watcher):
    watcher.start()
    gpu.lose(1)
    assert watcher.take() == [(1, NEEDS_RESET, "the GPU cannot be reached: GPU is lost")]
    wait_until(lambda: watcher.count("nvmlEventSetFree"))
    gpu.raise_xid(48)
    assert [fault[:2] for fault in watcher.take()] == [(0, INVALID)]
    assert watcher.after_a_full_look() == []


@pytest.mark.parametrize("function", ["nvmlEventSetWait", "nvmlDeviceGetFieldValues"])
def test_nvml_failing_later_is_doubted_once_and_watching_goes_on(gpu, watcher, function):
    watcher.start()
    gpu.fail(function, error=UNKNOWN_ERROR, times=1 << 30)
    watcher("watch.look_now()")
    assert sorted(fault[:2] for fault in watcher.take(2)) == [(0, DOUBTED), (1, DOUBTED)]
    assert watcher.after_a_full_look() == []
    gpu.clear_faults()
    gpu.raise_xid(48)
    assert [fault[:2] for fault in watcher.take()] == [(0, INVALID)]


@pytest.mark.parametrize(
    ("setup", "level"),
    [
        ("pass", "WARNING"),
        ("sys.modules['pynvml'] = None", "WARNING"),
        ("device_watch._can_load = lambda library: False", "DEBUG"),
    ],
    ids=["NVML fails", "no pynvml", "no driver"],
)
def test_nvml_unavailable_from_the_start_is_one_log_line(gpu, watcher, setup, level):
    gpu.fail("nvmlInitWithFlags", error=DRIVER_NOT_LOADED)
    watcher(setup)
    watcher.start()
    watcher("watch.look_now(); watch.close()")
    assert (watcher("logged"), watcher.take(0)) == ([level], [])


def test_a_gpu_without_events_is_still_looked_at(gpu, watcher):
    gpu.fail("nvmlDeviceRegisterEvents", error=3)
    watcher.start()
    gpu.set_ecc_errors(1)
    assert [fault[:2] for fault in watcher.after_a_full_look()] == [(0, INVALID)]
    assert watcher("logged") == ["WARNING"]


def test_a_hung_nvml_blocks_nothing_and_nothing_is_reported_after_close(gpu, watcher):
    gpu.hang("nvmlInitWithFlags")
    gpu.set_recovery_action(1)
    watcher("device_watch._START_TIMEOUT_SECONDS = 0.01")
    watcher.start()
    wait_until(lambda: watcher.count("nvmlInitWithFlags"))
    watcher("watch.look_now(); watch.close()")
    gpu.clear_faults()
    wait_until(lambda: watcher("threading.active_count()") == 1)
    assert (watcher.count("nvmlShutdown"), watcher.take(0)) == (1, [])
