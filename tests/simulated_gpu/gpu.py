"""A test's handle on the simulated devices: their environment, their state and their faults."""

import ctypes
import functools
import os
import re
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_bool, c_char_p, c_double, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .build import CONTROL_LIBRARY, DRIVER_LIBRARY, build
from .cards import MIB, SMALL, Card

_COUNTER = struct.Struct("56sQ")  # struct counter in call.c
_CARD = struct.Struct("56s5i2?2x")  # struct card in machine.h
_UUID_TEXT_BYTES = 41
_HANG, _NO_EFFECT = -1, -2  # machine.h, as are the gauges
_ECC_DISABLED, _ECC_COUNTS, _ROW_COUNTS, _RECOVERY_ACTION, _LOST, _COMPUTE_MODE = 0, 1, 3, 7, 8, 9
_MAILBOX = "/memfd:simulated-gpu-mailbox (deleted)"  # checkpoint.h
_STATES = ["running", "locked", "checkpointed", "failed"]
_SIGNATURES = {
    "machine_create": (c_void_p, [c_char_p, c_int, c_char_p, c_uint64, c_uint64]),
    "machine_close": (None, [c_void_p]),
    "machine_uuid_text": (None, [c_int, c_bool, c_char_p]),
    "machine_add_fault": (c_bool, [c_void_p, c_char_p, c_int, c_int, c_int, c_uint64]),
    "machine_clear_faults": (None, [c_void_p]),
    "machine_set_reclaim_delay": (None, [c_void_p, c_double]),
    "machine_raise_xid": (None, [c_void_p, c_int, c_int, c_int]),
    "machine_set_gauge": (None, [c_void_p, c_int, c_int, c_uint64]),
    "machine_set_driver_version": (None, [c_void_p, c_char_p]),
    "process_identity": (c_uint64, [c_int]),
    "ledger_allocate": (c_int, [c_void_p, c_int, c_uint64]),
    "ledger_used": (c_uint64, [c_void_p, c_int]),
    "ledger_peak": (c_uint64, [c_void_p, c_int]),
    "ledger_reset_peak": (None, [c_void_p, c_int]),
}


@dataclass(frozen=True)
class Mapping:
    address: int
    size: int
    access: str  # "none", "read" or "read-write"


class CheckpointCall(NamedTuple):
    step: str  # "lock", "checkpoint", "restore" or "unlock"
    pid: int
    error: int = 0


class SimulatedGpu:
    """The devices of one machine. Processes started with `env` share them.

    `state_dir` must not have served another instance. A `device` is an index on the machine,
    as in NVML, whatever a process's CUDA_VISIBLE_DEVICES says. A `pid` is as this process sees it,
    also for a process in another PID namespace.

    `memory_bytes` replaces the card's own size. With `mig`, CUDA sees one instance of each device,
    which has all of its memory; `uuids` are the parents' and `instance_uuids` the instances'.
    With `computes`, kernels give true results at a CPU's speed: see `computing`.
    """

    MIG_INSTANCE_ID = 1  # device.h

    def __init__(
        self,
        state_dir: Path,
        memory_bytes: int | None = None,
        devices: int = 2,
        context_bytes: int = 64 * MIB,
        card: Card = SMALL,
        mig: bool = False,
        integrated: bool = False,
        computes: bool = False,
    ) -> None:
        self.state_dir = state_dir.resolve()
        self.memory_bytes = card.memory_bytes if memory_bytes is None else memory_bytes
        self.context_bytes = context_bytes
        self._identities: dict[int, int] = {}
        libraries, self._control = _load_control_library()

        self.state_dir.mkdir(parents=True, exist_ok=True)
        packed_card = _CARD.pack(
            card.name.encode(),
            *card.capability,
            card.multiprocessors,
            card.shared_bytes_per_multiprocessor,
            card.l2_bytes,
            integrated,
            mig,
        )
        self._machine = self._control.machine_create(
            bytes(self.state_dir), devices, packed_card, self.memory_bytes, context_bytes
        )
        if not self._machine:
            raise ValueError(f"Cannot simulate {devices} devices in {state_dir}: is it in use?")
        weakref.finalize(self, _close, self._control, self._machine)

        self.uuids = [self._uuid(device) for device in range(devices)]
        self.instance_uuids = [self._uuid(device, True) for device in range(devices) if mig]
        self.env = {
            "SIMULATED_GPU_DIR": str(self.state_dir),
            "LD_PRELOAD": _prepend(libraries / DRIVER_LIBRARY, "LD_PRELOAD"),
            "LD_LIBRARY_PATH": _prepend(libraries, "LD_LIBRARY_PATH"),
            "TRITON_LIBCUDA_PATH": str(libraries),
            # FlashInfer's sampler compiles with nvcc, and is not among the emulated kernels.
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
        }
        if computes:
            # What torch.compile generates has no stand-in, so its functions must run as written.
            self.env |= {"SIMULATED_GPU_COMPUTES": "1", "TORCH_COMPILE_DISABLE": "1"}

    def used_bytes(self, device: int = 0) -> int:
        return self._control.ledger_used(self._machine, self._checked(device))

    def peak_bytes(self, device: int = 0) -> int:
        return self._control.ledger_peak(self._machine, self._checked(device))

    def reset_peak(self, device: int = 0) -> None:
        self._control.ledger_reset_peak(self._machine, self._checked(device))

    @contextmanager
    def hold(self, nbytes: int, device: int = 0) -> Iterator[None]:
        """Takes device memory, as another tenant of the GPU would."""
        fd = self._control.ledger_allocate(self._machine, self._checked(device), nbytes)
        if fd < 0:
            raise MemoryError(f"Device {device} does not have {nbytes} bytes free")
        try:
            yield
        finally:
            os.close(fd)

    def fail(
        self,
        function_name: str,
        error: int = 2,
        skip: int = 0,
        times: int = 1,
        pid: int | None = None,
    ) -> None:
        """Lets `skip` calls of a function pass, then makes the next `times` return `error`.

        `pid` is the caller, except for the checkpoint functions, where it is their target.
        """
        name = re.sub(r"_v\d$", "", function_name).encode()
        process = self._identity(pid) if pid else 0
        if not self._control.machine_add_fault(self._machine, name, error, skip, times, process):
            raise RuntimeError("Too many faults: call clear_faults()")

    def hang(
        self, function_name: str, skip: int = 0, times: int = 1, pid: int | None = None
    ) -> None:
        """Like `fail`, but the calls block until `clear_faults`, and then proceed."""
        self.fail(function_name, _HANG, skip, times, pid)

    def pretend(
        self, function_name: str, skip: int = 0, times: int = 1, pid: int | None = None
    ) -> None:
        """Like `fail`, but the calls report success and do nothing."""
        self.fail(function_name, _NO_EFFECT, skip, times, pid)

    def clear_faults(self) -> None:
        self._control.machine_clear_faults(self._machine)

    def set_reclaim_delay(self, seconds: float) -> None:
        """Keeps the memory that a process held when it died in use for this long.

        The delay starts at the first allocation or query of used memory after the death.
        """
        self.used_bytes()  # Settles earlier deaths under the old delay.
        self._control.machine_set_reclaim_delay(self._machine, seconds)

    def raise_xid(self, xid: int, device: int = 0, instance: int = -1) -> None:
        """Delivers an XID to the NVML event sets that have registered the device.

        `instance` is the id of the MIG instance that it concerns, if it is not the whole device.
        """
        self._control.machine_raise_xid(self._machine, self._checked(device), xid, instance)

    def set_ecc_errors(self, uncorrected: int, corrected: int = 0, device: int = 0) -> None:
        self._set_gauges(device, _ECC_COUNTS, corrected, uncorrected)

    def disable_ecc(self, device: int = 0) -> None:
        self._set_gauges(device, _ECC_DISABLED, True)

    def set_remapped_rows(
        self,
        correctable: int = 0,
        uncorrectable: int = 0,
        pending: bool = False,
        failed: bool = False,
        device: int = 0,
    ) -> None:
        self._set_gauges(device, _ROW_COUNTS, correctable, uncorrectable, pending, failed)

    def set_recovery_action(self, action: int, device: int = 0) -> None:
        self._set_gauges(device, _RECOVERY_ACTION, action)

    def lose(self, device: int = 0) -> None:
        """NVML reports the device as lost from now on. CUDA calls are not affected."""
        self._set_gauges(device, _LOST, True)

    def set_compute_mode(self, mode: int, device: int = 0) -> None:
        """2 admits no new context, and 3 admits one process at a time."""
        self._set_gauges(device, _COMPUTE_MODE, mode)

    def set_driver_version(self, version: str) -> None:
        """Checkpoints and the recovery action need 570, and device maps 580."""
        self._control.machine_set_driver_version(self._machine, version.encode())

    def with_jobs(self) -> dict[str, str]:
        """Makes the driver one that has jobs. Returns the variables that find their launcher."""
        self.set_driver_version("610.43.02")
        return {"PATH": _prepend(Path(__file__).with_name("bin"), "PATH")}

    def process_state(self, pid: int) -> str | None:
        """One of running, locked, checkpointed and failed; None if it does not use CUDA."""
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                if str(descriptor.readlink()) == _MAILBOX:
                    return _STATES[struct.unpack_from("i", descriptor.read_bytes())[0]]
        return None

    def checkpoint_calls(self) -> list[CheckpointCall]:
        """Every step that has returned, in order, with the pid that its caller passed."""
        log = self.state_dir / "checkpoints"
        lines = map(str.split, log.read_text().splitlines() if log.exists() else [])
        return [CheckpointCall(step, int(pid), int(error)) for step, pid, error in lines]

    def calls(self, pid: int) -> dict[str, int]:
        """How often a process has called each function, named without its `_v2`."""
        counters = _COUNTER.iter_unpack(self._process_file("calls", pid))
        return {name.rstrip(b"\0").decode(): count for name, count in counters if count}

    def mappings(self, pid: int) -> list[Mapping]:
        """A process's VMM mappings in address order; after its death, the last that it had."""
        latest = {}
        for line in self._process_file("mappings", pid).decode().split("\n")[:-1]:
            address, size, access = line.split()
            latest[int(address)] = Mapping(int(address), int(size), access)
        return [mapping for _, mapping in sorted(latest.items()) if mapping.access != "unmapped"]

    def _process_file(self, subdirectory: str, pid: int) -> bytes:
        path = self.state_dir / subdirectory / str(self._identity(pid))
        return path.read_bytes() if path.exists() else b""

    def _identity(self, pid: int) -> int:
        """A process that was never seen alive is taken to have been in our PID namespace."""
        if identity := self._control.process_identity(pid):
            self._identities[pid] = identity
        return self._identities.get(pid, self._control.process_identity(0) >> 32 << 32 | pid)

    def _set_gauges(self, device: int, first: int, *values: int) -> None:
        for gauge, value in enumerate(values, first):
            self._control.machine_set_gauge(self._machine, self._checked(device), gauge, value)

    def _uuid(self, device: int, instance: bool = False) -> str:
        text = ctypes.create_string_buffer(_UUID_TEXT_BYTES)
        self._control.machine_uuid_text(device, instance, text)
        return text.value.decode()

    def _checked(self, device: int) -> int:
        if not 0 <= device < len(self.uuids):
            raise IndexError(f"There is no device {device}")
        return device


@functools.cache
def _load_control_library() -> tuple[Path, ctypes.CDLL]:
    libraries = build()
    control = ctypes.CDLL(str(libraries / CONTROL_LIBRARY))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(control, name)
        function.restype, function.argtypes = result, arguments
    return libraries, control


def _close(control: ctypes.CDLL, machine: int) -> None:
    # Counting deletes the files of dead processes' memory, which can be large.
    control.machine_set_reclaim_delay(machine, 0)
    control.ledger_used(machine, 0)
    control.machine_close(machine)


def _prepend(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))
