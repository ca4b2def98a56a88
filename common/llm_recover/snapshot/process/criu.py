"""Runs CRIU, with its images streamed to and from an archive, or restored from plain files."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from llm_recover.contract.archive_summary import Summary
from llm_recover.errors import SnapshotError
from llm_recover.snapshot.process import helper, requirements, standstill
from llm_recover.system import scarcity, unix
from llm_recover.system.processes import Child
from llm_recover.system.waiting import ends_within, first_of, running_timeout

_TIMEOUT_SECONDS = 900
_CLEAN_UP_SECONDS = 30
_NETWORK = "engine-network"
_OPTIONS = (
    *("--no-default-config", "--log-file", "criu.log", "--manage-cgroups=ignore"),
    *("--ext-mount-map", "auto", "--enable-external-masters", "--enable-external-sharing"),
    *("--tcp-established", "--network-lock", "skip", "--file-locks", "--ghost-limit", "1G"),
    "--link-remap",  # a semaphore stays mapped under the temporary name that it was made with
)

_CriuAction = Literal["dump", "restore"]


@asynccontextmanager
async def deadline(what: str, seconds: float) -> AsyncIterator[None]:
    try:
        async with running_timeout(seconds):
            yield
    except TimeoutError:
        raise SnapshotError(f"{what} took more than {seconds:g} s") from None


@dataclass(frozen=True)
class Stream:
    archive: Path
    setting: str  # see `stream.main`; for a restore, the checksum of the index


@dataclass(frozen=True)
class Criu:
    program: Path
    pasta: Path
    work_dir: Path  # for its sockets and logs; no image is written here

    @classmethod
    async def find(cls, chosen: Path | None, work_dir: Path) -> "Criu":
        """Raises `UsageError`, with the remedy, unless this machine can take snapshots."""
        requirements.require_root()
        program, pasta = requirements.locate(chosen)
        outcomes = await asyncio.gather(
            requirements.version_of(program),
            requirements.require_kernel_support(program),
            return_exceptions=True,
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return cls(program, pasta, work_dir)

    async def dump(
        self,
        pid: int,
        network: int,
        archive: Path,
        compress: bool,
        watch: Callable[[Child], None],
        unused_mounts: Sequence[Path] = (),
    ) -> Summary:
        """The tree runs on afterwards, also after a failure. `watch` gets the streaming helper."""
        external = f"net[{os.fstat(network).st_ino}]:{_NETWORK}"
        options = ["--tree", str(pid), "--leave-running", "--external", external]
        options += [f"--skip-mnt={path}" for path in unused_mounts]
        stream = Stream(archive, "lz4" if compress else "raw")
        async with (
            standstill.after_dump(pid) as script,
            self._running("dump", [*options, "--action-script", script], stream) as run,
        ):
            assert run.streamer is not None
            watch(run.streamer)
            await run.finish()
            return msgspec.json.decode(run.streamer.lines[-1], type=Summary)

    async def restore(
        self,
        images: Stream | Path,
        network: int,
        replacements: dict[str, int],
        adopt: Callable[[int], None],
    ) -> None:
        """From a stream or a folder. `replacements` stand in for the old tree's pipes and files.

        `adopt` gets the new tree's first process, our child, if there is one: even after a failure.
        """
        options = ["--restore-detached", "--root", "/", "--pidfile", "pid"]
        inherited = {**replacements, _NETWORK: network}
        for name, descriptor in inherited.items():
            options += ["--inherit-fd", f"fd[{descriptor}]:{name.removeprefix('/')}"]
        pass_fds = list(inherited.values())
        async with self._running("restore", options, images, pass_fds) as run:
            try:
                await run.finish()
            finally:
                await run.stop()
                if run.criu.status == 0:
                    pid = await scarcity.retry_call((run.directory / "pid").read_text)
                    adopt(int(pid))

    @asynccontextmanager
    async def _running(
        self,
        action: _CriuAction,
        options: list[str],
        images: Stream | Path,
        pass_fds: Sequence[int] = (),
    ) -> AsyncIterator["_CriuRun"]:
        directory = Path(tempfile.mkdtemp(".run", "criu-", self.work_dir))
        with ExitStack() as cleanup:
            cleanup.callback(scarcity.remove_tree, directory)
            held = await scarcity.retry_call(os.open, directory, os.O_PATH)
            cleanup.callback(os.close, held)
            name = f"/proc/{os.getpid()}/fd/{held}"  # short enough for the address of a socket
            streamer = None
            if isinstance(images, Stream):
                streamer = await _start_streamer(action, images, directory)
                places = ["--stream", "--images-dir", name]
            else:
                places = ["--images-dir", str(images), "--work-dir", name]
            try:
                # An empty --libdir keeps CRIU's CUDA plugin out: it hides its failures.
                places += ["--libdir", name]
                command = [str(self.program), action, *options, *_OPTIONS, *places]
                # Not tethered: killed in a dump, CRIU would leave its code in the processes.
                criu = await scarcity.retry_call(Child, command, pass_fds, tethered=False)
            except BaseException:
                if streamer:
                    await streamer.close()
                raise
            run = _CriuRun(action, directory, criu, streamer)
            try:
                yield run
            finally:
                await run.stop()


async def _start_streamer(action: _CriuAction, stream: Stream, directory: Path) -> Child:
    mode = "capture" if action == "dump" else "serve"  # CRIU looks for a socket of that name
    address = directory / f"streamer-{mode}.sock"
    with await scarcity.retry_call(unix.listen_privately, address) as listener:
        listener.setblocking(True)
        arguments = mode, listener.fileno(), stream.archive, stream.setting
        command = helper.command("process.stream", *arguments)
        return await scarcity.retry_call(Child, command, [listener.fileno()])


@dataclass(frozen=True)
class _CriuRun:
    """CRIU, and the program that streams its images, unless it reads files."""

    action: _CriuAction
    directory: Path
    criu: Child
    streamer: Child | None

    async def finish(self) -> None:
        """If both have failed it raises the streamer's error, since that makes CRIU fail too."""
        async with deadline(f"criu {self.action}", _TIMEOUT_SECONDS):
            if streamer := self.streamer:
                await first_of(self.criu.wait(), streamer.wait())
                if await self._has_failed(streamer):
                    raise helper.failure(await streamer.wait(), streamer.lines)
            await self.criu.wait()
        if self.criu.status != 0:
            raise SnapshotError(f"criu {self.action} failed: {self._errors()}")

    async def stop(self) -> None:
        """Without its stream CRIU fails by itself, and undoes what it has done."""
        if self.streamer:
            await self.streamer.close()
        if not await ends_within(_CLEAN_UP_SECONDS, self.criu.wait()):
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.criu.pid).children():
                    child.kill()
        await self.criu.close()

    async def _has_failed(self, streamer: Child) -> bool:
        """Once either has ended. False only after CRIU has."""
        if streamer.status not in (None, 0):
            return True
        if await self.criu.wait() != 0:
            # A failed streamer's pipes close, and CRIU fails, a moment before its exit shows.
            return await ends_within(0.2, streamer.wait()) and streamer.status != 0
        if self.action == "dump":  # the streamer has yet to finish the archive
            return await streamer.wait() != 0
        return False

    def _errors(self) -> str:
        log = self.directory / "criu.log"
        lines = log.read_text(errors="replace").splitlines() if log.exists() else self.criu.lines
        errors = [line for line in lines if "Error" in line and "RLIMIT_NOFILE" not in line]
        return " | ".join(errors[:4] or lines[-4:])
