"""Process 1 of an engine's namespaces: `python sandbox_init.py SCRATCH COMMAND...`.

It sets the namespaces up, runs the command and reaps orphans. When it ends, with the command or
with the supervisor that holds its standard input, the kernel ends all the rest. It is part of every
snapshot, so it imports only the standard library.
"""

import ctypes
import errno
import os
import struct
import sys
import threading
import time

_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_MNT_DETACH = 2
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_SECCOMP_RET_ERRNO = 0x00050000
_SECCOMP_RET_ALLOW = 0x7FFF0000
_BPF_LOAD_WORD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_RETURN = 0x06
_IO_URING_SETUP = 425  # on every architecture
_LINGER_SECONDS = 0.5

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        sys.exit(
            f"cannot set up the engine's namespaces: {name}: {os.strerror(ctypes.get_errno())}"
        )


def _mount(kind: bytes | None, target: bytes, flags: int = 0) -> None:
    _call("mount", kind, target, kind, ctypes.c_ulong(flags), None)


def _deny_io_uring() -> None:
    """CRIU cannot dump a ring. Told that the kernel has none, libuv uses epoll alone."""
    # Each step is an operation, the steps to skip if true and if false, and an operand.
    steps = [
        (_BPF_LOAD_WORD, 0, 0, 0),  # the system call's number
        (_BPF_JUMP_IF_EQUAL, 0, 1, _IO_URING_SETUP),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ERRNO | errno.ENOSYS),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _call("prctl", _PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), program)


def _end_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(1)


def _reap_orphans_until_exit(engine: int) -> None:
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != engine:
        os.waitpid(ended.si_pid, 0)


def main(scratch: str, *command: str) -> None:
    if os.getpid() != 1:  # it would mount over the host's own /proc and /dev/shm
        sys.exit("this program runs only in new namespaces")
    _mount(None, b"/", _MS_REC | _MS_PRIVATE)
    for kind, target in [(b"proc", b"/proc"), (b"tmpfs", b"/dev/shm")]:
        _libc.umount2(target, _MNT_DETACH)  # or CRIU would record what ours hides
        _mount(kind, target)
    os.mkdir(scratch, 0o700)  # noqa: PTH102
    _deny_io_uring()
    no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    engine = os.posix_spawnp(command[0], command, os.environ, file_actions=[no_input])
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    _reap_orphans_until_exit(engine)
    # The supervisor reads the exit status from the zombie. Were we to end at once, it might find
    # only the other processes, killed by our end.
    time.sleep(_LINGER_SECONDS)
    code = os.waitstatus_to_exitcode(os.waitpid(engine, 0)[1])
    os._exit(code if code >= 0 else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
