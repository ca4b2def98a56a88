"""The child process that calls the NVIDIA driver for `snapshot.process.cuda`.

Its standard input is a packet socket. A request is `[function, *arguments]` in JSON, and the reply
is `[error, result]`. It starts on the recovery path, so it uses only the standard library, which
also frees it from the version of the CUDA bindings.
"""

import ctypes
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p, create_string_buffer

CUDA = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
MESSAGE_BYTES = 1 << 16

# Values of CUresult.
_INVALID_VALUE = 1
_NOT_INITIALIZED = 3
_STUB_LIBRARY = 34
_NO_DEVICE = 100

_STATES = {0: "running", 1: "locked", 2: "checkpointed", 3: "failed"}
_TEXT_BYTES = 256
_GRACE_SECONDS = 5
_TICKS = 10
_MIB = 1 << 20


class _CallError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _LockArguments(ctypes.Structure):
    _fields_ = (("timeout_ms", c_uint), ("reserved", ctypes.c_byte * 60))


class _RestoreArguments(ctypes.Structure):
    _fields_ = (("pairs", c_char_p), ("pair_count", c_uint), ("reserved", ctypes.c_byte * 52))


_load = functools.cache(ctypes.CDLL)


def _call(name: str, *arguments: object) -> None:
    is_nvml = name.startswith("nvml")
    try:
        status = _load(NVML if is_nvml else CUDA)[name](*arguments)
    except (OSError, AttributeError) as missing:
        raise _CallError(f"the driver is missing or too old: {missing}") from None
    if status:
        text = c_char_p()
        if not is_nvml:
            _load(CUDA).cuGetErrorName(status, byref(text))
        meaning = f" ({text.value.decode()})" if text.value else ""
        raise _CallError(f"{name} returned {status}{meaning}", status)


def describe() -> dict[str, object] | None:
    try:
        _call("cuInit", 0)
    except _CallError as error:
        if error.status in (None, _STUB_LIBRARY, _NO_DEVICE):
            return None
        raise
    count = c_int()
    device = c_int()
    size = c_size_t()
    text = create_string_buffer(_TEXT_BYTES)
    visible = []
    models = []
    _call("cuDeviceGetCount", byref(count))
    for ordinal in range(count.value):
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDeviceGetUuid_v2", text, device)
        digits = text.raw[:16].hex()
        visible.append(
            f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
        )
        _call("cuDeviceGetName", text, _TEXT_BYTES, device)
        _call("cuDeviceTotalMem_v2", byref(size), device)
        models.append(f"{text.value.decode()} ({size.value // _MIB} MiB)")
    _call("nvmlInit_v2")
    _call("nvmlSystemGetDriverVersion", text, _TEXT_BYTES)
    driver = text.value.decode()
    return {"driver": driver, "visible": visible, "models": models, "installed": _installed()}


def _installed() -> list[str]:
    count = c_uint()
    device = c_void_p()
    text = create_string_buffer(_TEXT_BYTES)
    found = []
    _call("nvmlDeviceGetCount_v2", byref(count))
    for index in range(count.value):
        try:
            _call("nvmlDeviceGetHandleByIndex_v2", index, byref(device))
            _call("nvmlDeviceGetUUID", device, text, _TEXT_BYTES)
        except _CallError:
            continue  # a GPU that is lost or forbidden must not cost the others their snapshots
        found.append(text.value.decode())
    return found


def uses_cuda(pid: int) -> bool:
    try:
        _call("cuCheckpointProcessGetRestoreThreadId", pid, byref(c_int()))
    except _CallError as error:
        if error.status in (_INVALID_VALUE, _NOT_INITIALIZED):
            return False
        raise
    return True


def state(pid: int) -> str:
    number = c_int()
    _call("cuCheckpointProcessGetState", pid, byref(number))
    return _STATES.get(number.value, f"number {number.value}")


def lock(pid: int, timeout_ms: int) -> None:
    _call("cuCheckpointProcessLock", pid, byref(_LockArguments(timeout_ms)))


def checkpoint(pid: int) -> None:
    _call("cuCheckpointProcessCheckpoint", pid, None)


def restore(pid: int, moves: dict[str, str] | None = None) -> None:
    if not moves:
        _call("cuCheckpointProcessRestore", pid, None)
        return
    pairs = b"".join(_uuid_bytes(old) + _uuid_bytes(new) for old, new in moves.items())
    arguments = _RestoreArguments(pairs, len(moves))
    _call("cuCheckpointProcessRestore", pid, byref(arguments))


def _uuid_bytes(gpu: str) -> bytes:
    return bytes.fromhex(gpu.removeprefix("GPU").replace("-", ""))


def unlock(pid: int) -> None:
    _call("cuCheckpointProcessUnlock", pid, None)


_FUNCTIONS: list[Callable[..., object]] = [
    describe,
    uses_cuda,
    state,
    lock,
    checkpoint,
    restore,
    unlock,
]


def _exit_after(seconds: float) -> None:
    for _ in range(_TICKS):  # so that a pause of all our processes costs one at most
        time.sleep(seconds / _TICKS)
    os._exit(1)


def _serve(timeout: float) -> None:
    # The parent enforces the deadline. This ends a hung call that has outlived its parent.
    threading.Thread(target=_exit_after, args=[timeout + _GRACE_SECONDS], daemon=True).start()
    functions = {function.__name__: function for function in _FUNCTIONS}
    while request := os.read(0, MESSAGE_BYTES):
        name, *arguments = json.loads(request)
        reply: tuple[str | None, object]
        try:
            # Without cuInit a restore needs persistence mode, and `uses_cuda` could not tell
            # whether "not initialized" means the other process or this one.
            if name != "describe":
                _call("cuInit", 0)
            reply = (None, functions[name](*arguments))
        except _CallError as error:
            reply = (str(error), None)
        os.write(0, json.dumps(reply).encode())


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
