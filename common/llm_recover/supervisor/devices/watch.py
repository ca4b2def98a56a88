"""Reports the faults of every GPU, from NVML.

Any NVML call can block, so daemon threads make them all. One waits for XIDs. Nothing can interrupt
that wait, so another reads the ECC counts and recovery actions, periodically and on request.
"""

import asyncio
import ctypes
import functools
import importlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llm_recover.policy import device_faults
from llm_recover.policy.device_faults import Fault
from llm_recover.system import tasks
from llm_recover.system.device_usage import mig_devices_of
from llm_recover.system.waiting import ends_within

logger = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS = 30
_LOOK_INTERVAL_SECONDS = 3
_WAIT_SECONDS = 0.25
_RECOVERY_ACTION_FIELD = 230  # older releases of pynvml have no name for it
_NO_INSTANCE = 0xFFFFFFFF  # in an event that concerns the whole GPU


@dataclass
class _Gpu:
    uuid: str
    handle: Any
    ecc_errors: int | None = None
    recovery_action: int = 0
    reports_xids: bool = False
    instances: dict[str, int] = field(default_factory=dict)  # MIG: each device's GPU instance

    def devices(self, instance: int = _NO_INSTANCE) -> list[str]:
        """The names under which engines may know what a report concerns."""
        within = [name for name, own in self.instances.items() if instance in (own, _NO_INSTANCE)]
        return [self.uuid, *within]


class DeviceWatch:
    """Calls `on_fault` on the event loop that constructed it, until it is closed."""

    def __init__(self, on_fault: Callable[[Fault], None]) -> None:
        self._on_fault = on_fault
        self._loop = asyncio.get_running_loop()
        self._started = asyncio.Event()
        self._closed = threading.Event()
        self._should_look = threading.Event()
        self._failures: set[tuple[str, bool]] = set()  # those reported: UUID, and whether lost
        self._is_broken = False
        self._nvml: Any = None
        self._gpus: dict[int | None, _Gpu] = {}  # by the address of the handle

    async def start(self) -> None:
        """NVML keeps no history, so only what happens after this returns is sure to be seen."""
        self._start_thread("gpu-xids", self._run)
        if not await ends_within(_START_TIMEOUT_SECONDS, self._started.wait()):
            logger.warning("GPU errors go unseen until NVML answers")

    def watches(self, device: str) -> bool:
        return not self._is_broken and any(
            gpu.reports_xids and device in gpu.devices() for gpu in list(self._gpus.values())
        )

    def look_now(self) -> None:
        self._should_look.set()

    def close(self) -> None:
        self._closed.set()
        self._should_look.set()

    def _start_thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception:  # the replica can serve on, as it does without NVML
                self._is_broken = True
                logger.exception("GPU errors will go unseen: watching for them failed")

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    def _run(self) -> None:
        try:
            events = self._connect()
        finally:
            self._on_loop(self._started.set)
        if events is None:
            return
        looker = self._start_thread("gpu-health", self._keep_looking)
        events = self._listen(events)
        looker.join()
        with suppress(self._nvml.NVMLError):
            self._nvml.nvmlEventSetFree(events)
            self._nvml.nvmlShutdown()

    def _connect(self) -> Any:
        """Returns the event set, or None without NVML."""
        if not any(map(_can_load, ["libnvidia-ml.so.1", "libcuda.so.1"])):
            logger.debug("No NVIDIA driver is installed, so there are no GPUs to watch")
            return None
        try:
            nvml = importlib.import_module("pynvml")
        except ImportError:
            logger.warning("GPU errors will go unseen: install the `nvidia-ml-py` package")
            return None
        self._nvml = nvml
        try:
            nvml.nvmlInit()
            count = nvml.nvmlDeviceGetCount()
            events = nvml.nvmlEventSetCreate()
        except nvml.NVMLError as error:
            logger.warning("GPU errors will go unseen: NVML is unavailable: %s", error)
            return None
        problems = []
        for index in range(count):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                gpu = _Gpu(nvml.nvmlDeviceGetUUID(handle), handle)
                self._gpus[_address(handle)] = gpu
            except nvml.NVMLError as error:
                problems.append(f"GPU {index}: {error}")
                continue
            try:
                for name, part in mig_devices_of(nvml, handle).items():
                    gpu.instances[name] = nvml.nvmlDeviceGetGpuInstanceId(part)
            except nvml.NVMLError as error:
                problems.append(f"MIG instances of GPU {index}: {error}")
            try:
                self._register(gpu, events)
            except nvml.NVMLError as error:
                problems.append(f"XIDs of GPU {index}: {error}")
            problems += [f"GPU {index}: {error}" for error in self._look(gpu)]
        if problems:
            logger.warning("Some GPU errors may go unseen: %s", "; ".join(problems))
        return events

    def _register(self, gpu: _Gpu, events: Any) -> None:
        nvml = self._nvml
        nvml.nvmlDeviceRegisterEvents(gpu.handle, nvml.nvmlEventTypeXidCriticalError, events)
        gpu.reports_xids = True

    def _listen(self, events: Any) -> Any:
        """Returns the event set that was in use last."""
        nvml = self._nvml
        while not self._closed.is_set():
            try:
                event = nvml.nvmlEventSetWait_v2(events, int(_WAIT_SECONDS * 1000))
            except nvml.NVMLError_Timeout:
                continue
            except nvml.NVMLError as error:
                self.look_now()  # the error does not say which GPU it is about
                if self._means_lost(error):
                    events = self._without_lost_gpus(events)
                else:
                    self._report_failure(error, *self._gpus.values())
                self._closed.wait(_WAIT_SECONDS)
                continue
            if gpu := self._gpus.get(_address(event.device)):
                self._report_xid(gpu, event.eventData, event.gpuInstanceId)
            self.look_now()
        return events

    def _without_lost_gpus(self, old_events: Any) -> Any:
        """One lost GPU fails every wait, which would hide the XIDs of the others."""
        nvml = self._nvml
        try:
            events = nvml.nvmlEventSetCreate()
        except nvml.NVMLError:
            return old_events  # the next wait fails too, and leads back here
        for gpu in self._gpus.values():
            try:
                self._if_supported(self._register, gpu, events)
            except nvml.NVMLError as error:
                self._report_failure(error, gpu)
        with suppress(nvml.NVMLError):
            nvml.nvmlEventSetFree(old_events)
        return events

    def _report_xid(self, gpu: _Gpu, xid: int, instance: int) -> None:
        action = None
        if xid == device_faults.RECOVERY_ACTION_XID:
            with suppress(self._nvml.NVMLError):
                action = self._recovery_action(gpu)
        self._report(gpu, device_faults.from_xid(gpu.uuid, xid, action), instance)

    def _keep_looking(self) -> None:
        while not self._closed.is_set():
            self._should_look.wait(_LOOK_INTERVAL_SECONDS)
            self._should_look.clear()
            for gpu in self._gpus.values():
                for error in self._look(gpu):
                    self._report_failure(error, gpu)

    def _look(self, gpu: _Gpu) -> list[Exception]:
        """Reports what changed, and returns the errors of the queries that failed."""
        errors = []
        for check in (self._check_recovery_action, self._check_ecc):
            try:
                check(gpu)
            except self._nvml.NVMLError as error:
                errors.append(error)
        return errors

    def _check_recovery_action(self, gpu: _Gpu) -> None:
        action = self._if_supported(self._recovery_action, gpu) or 0
        if action and action != gpu.recovery_action:
            self._report(gpu, device_faults.from_recovery_action(gpu.uuid, action))
        gpu.recovery_action = action

    def _check_ecc(self, gpu: _Gpu) -> None:
        """The first count is the baseline: those errors came before our weights."""
        errors = self._if_supported(self._ecc_errors, gpu)
        if errors is not None and gpu.ecc_errors is not None and errors > gpu.ecc_errors:
            self._report(gpu, device_faults.from_ecc_errors(gpu.uuid, errors - gpu.ecc_errors))
        gpu.ecc_errors = errors

    def _recovery_action(self, gpu: _Gpu) -> int:
        [action] = self._nvml.nvmlDeviceGetFieldValues(gpu.handle, [_RECOVERY_ACTION_FIELD])
        if action.nvmlReturn:
            raise self._nvml.NVMLError(action.nvmlReturn)
        return int(action.value.uiVal)

    def _ecc_errors(self, gpu: _Gpu) -> int:
        nvml = self._nvml
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        since = nvml.NVML_VOLATILE_ECC
        return int(nvml.nvmlDeviceGetTotalEccErrors(gpu.handle, kind, since))

    def _if_supported(self, query: Callable[..., int | None], *arguments: object) -> int | None:
        nvml = self._nvml
        with suppress(
            nvml.NVMLError_NotSupported,
            nvml.NVMLError_FunctionNotFound,
            nvml.NVMLError_InvalidArgument,  # a field that the driver predates
            nvml.NVMLError_NoPermission,
            nvml.NVMLError_VgpuEccNotSupported,
        ):
            return query(*arguments)
        return None

    def _means_lost(self, error: Exception) -> bool:
        return isinstance(
            error, self._nvml.NVMLError_GpuIsLost | self._nvml.NVMLError_ResetRequired
        )

    def _report_failure(self, error: Exception, *gpus: _Gpu) -> None:
        is_lost = self._means_lost(error)
        judge = device_faults.from_lost_gpu if is_lost else device_faults.from_nvml_failure
        faults = [judge(device, str(error)) for gpu in gpus for device in gpu.devices()]

        def report_new() -> None:
            for fault in faults:
                if (fault.device, is_lost) not in self._failures:
                    self._failures.add((fault.device, is_lost))
                    self._deliver(fault)

        self._on_loop(report_new)

    def _report(self, gpu: _Gpu, fault: Fault, instance: int = _NO_INSTANCE) -> None:
        for device in gpu.devices(instance):
            self._on_loop(functools.partial(self._deliver, fault._replace(device=device)))

    def _deliver(self, fault: Fault) -> None:
        if not self._closed.is_set():
            self._on_fault(fault)

    def _on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(tasks.must_not_fail()(callback))


def _can_load(library: str) -> bool:
    with suppress(OSError):
        ctypes.CDLL(library)
        return True
    return False


def _address(handle: Any) -> int | None:
    """Handles do not compare equal, and a lost GPU no longer tells its UUID."""
    return ctypes.cast(handle, ctypes.c_void_p).value
