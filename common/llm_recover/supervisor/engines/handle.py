"""The supervisor's handle on one engine: its processes, their lifelines and its commands."""

import asyncio
import shutil
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from llm_recover.contract import control
from llm_recover.contract.plans import Source
from llm_recover.contract.signals import WAKE_SOCKETS
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.supervisor.engines.hangs import HangWatch
from llm_recover.supervisor.engines.link import CommandError, ControlChannel, Link
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.system import tracebacks, unix
from llm_recover.system.processes import wait_for_exit
from llm_recover.system.wire import AsyncChannel

Cause = Literal["exit", "hang", "device", "planned"]

# A resumed engine has only to map its weights and score the canary.
_RESUME_TIMEOUT_SECONDS = 300
_LAST_WORDS_SECONDS = 15


class EngineHandle:
    """Reports its first failure, of whatever kind, to `on_failure`, and nothing after that."""

    def __init__(
        self,
        assignment: control.Assignment,
        source: Source,
        tree: ProcessTree,
        control_socket: Path,
        hang_timeout: float,
        on_ready: Callable[["EngineHandle", control.Ready], None],
        on_failure: Callable[["EngineHandle", Cause, str], None],
        on_news: Callable[[control.News], None],
    ) -> None:
        self.id, self.assignment = assignment.engine, assignment
        self.started_from, self.tree = source, tree
        self.links: list[Link] = []
        self.start_seconds: float | None = None
        self.failure: str | None = None
        self.is_ready = self.is_promoting = self.is_dead = False
        self.ran_loader = False
        self.failed_by_rebuild = False
        self.adapters: dict[str, control.Adapter] | None = None  # None if they are not known
        self.missing_adapters: list[str] = []
        self.settings: dict[str, control.Setting] = {}  # those that it was given, by subject
        self.missing_settings: dict[str, str] = {}
        self.has_taken_settings = False
        self.state_lock = asyncio.Lock()  # for its adapters and settings
        self.has_served = False
        self._started_at = time.monotonic()
        self._control_socket, self._hang_timeout = control_socket, hang_timeout
        self._on_ready, self._on_failure = on_ready, on_failure
        self._on_news = on_news
        self._is_suspended = False
        self._leftovers: list[Path] = []
        self._watchers: dict[str, asyncio.Task[None]] = {}
        too_slow = f"it did not start within {assignment.timeout:g} s"
        self._watch("start", self._fail_later(assignment.timeout, "hang", too_slow))

    @property
    def pids(self) -> list[int]:
        """The processes that it needs, from the outermost on."""
        links = sorted(self.links, key=lambda link: (link.process != control.SERVER, link.pid))
        is_only_our_init = self.tree.sandbox and self.links
        leader = [self.tree.pid] if self.tree.pid and not is_only_our_init else []
        return list(dict.fromkeys([*leader, *(link.pid for link in links)]))

    @property
    def http_socket(self) -> Path:
        return self.tree.outside_path(Path(self.assignment.http_socket))

    @property
    def last_output(self) -> str:
        """Whole if it failed to start. Later its lines may quote requests."""
        output = b"".join(self.tree.last_output).decode(errors="replace")
        return output if self.start_seconds is None else tracebacks.only_frames(output)

    def watch_processes(self) -> None:
        self._watch("exit", self._watch_exit())
        self._watch("hangs", self._watch_hangs())

    def fail(self, cause: Cause, reason: str) -> None:
        if not self.is_dead:
            self.is_dead, self.failure = True, None if cause == "planned" else reason
            self._on_failure(self, cause, reason)

    async def serve_lifeline(self, join: control.Join, channel: ControlChannel) -> None:
        if self.is_dead:
            return
        link = Link(join.process, channel)
        self.links.append(link)
        await link.serve(self.assignment, self._receive, lambda: self._lost(link))
        if not self._is_suspended:
            self._lost(link)

    async def ask_server(self, operation: control.Operation, **arguments: object) -> control.Values:
        servers = [link for link in self.links if link.process == control.SERVER]
        if not servers:
            raise CommandError("its API server has not joined")
        return await servers[0].call(operation, **arguments)

    async def ask_ranks(self, operation: control.Operation, **arguments: object) -> list[Any]:
        """Each rank's value, in order. Even after an error, none is still at work."""
        calls = (link.call(operation, **arguments) for link in self.links)
        values: control.Values = {}
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            values |= answer
        if not values:
            raise CommandError(f"no process of {self.id} answers {operation}")
        return [values[rank] for rank in sorted(values, key=int)]

    async def require(
        self, work: Coroutine[Any, Any, Any], what: str, timeout: float
    ) -> Any | None:
        """The result of commands that the engine must not fail. None means that it has failed."""
        try:
            result = await asyncio.wait_for(work, timeout)
        except TimeoutError:
            self.fail("hang", f"it did not {what} within {timeout:g} s")
        except RecoverError as error:
            self.fail("exit", self._without_requests(str(error)))
        return None if self.is_dead else result

    async def promote(self, timeout: float) -> dict[str, float] | None:
        """The seconds that each phase took."""
        self.is_promoting = True
        # A little less, so that the engine's reason for giving up arrives before the deadline.
        command = self.ask_server("promote", timeout=0.9 * timeout)
        phases: dict[str, float] | None = await self.require(command, "take over", timeout)
        self.is_promoting = False
        return phases

    async def is_healthy(self) -> bool:
        return (
            await self.require(self.ask_server("check"), "answer", self._hang_timeout) is not None
        )

    async def suspend(self) -> set[str] | None:
        """Leave the engine with no tie to the outside. Returns the files that it has imported."""
        async with self.state_lock:
            files: set[str] | None = await self.require(
                self._suspend(), "suspend itself", _RESUME_TIMEOUT_SECONDS
            )
        return files

    async def resume(self) -> None:
        """Have a suspended engine, or a clone of one, join us, prove itself and park."""
        if not self.is_dead:
            self._is_suspended = False
            self._watch("hangs", self._watch_hangs())
            await self.require(self._resume(), "resume", _RESUME_TIMEOUT_SECONDS)

    def kill(self) -> None:
        """Stop every process that could still answer a request. `destroy` does the rest."""
        self.is_dead = True
        for link in self.links:
            link.close()
        if not self.links:
            self.tree.kill(self.pids)
        for watcher in self._watchers.values():
            watcher.cancel()

    async def destroy(self) -> int | None:
        status = await self.tree.destroy()
        if not self.tree.sandbox:  # whose files end with it
            shutil.rmtree(self.http_socket.parent, ignore_errors=True)
            for path in self._leftovers:
                path.unlink(missing_ok=True)
        return status

    def _without_requests(self, report: str) -> str:
        """Once it has served, an exception's message may quote one."""
        if not (self.has_served or self.has_taken_settings):
            return report
        headline, _, details = report.partition("\n")
        return f"{headline.partition(': ')[0]}\n{tracebacks.only_frames(details)}"

    def _lost(self, link: Link) -> None:
        """A first engine that fails to start often ends its workers before it says why."""
        if self.assignment.is_shadow or self.start_seconds is not None:
            self.fail("exit", f"{link} died")
        elif not self.is_dead and "last words" not in self._watchers:
            self._watch("last words", self._fail_later(_LAST_WORDS_SECONDS, "exit", f"{link} died"))

    def _receive(self, message: control.ToSupervisor) -> None:
        match message:
            case control.Fatal(reason, fits_rebuild) if not self.is_dead:
                self.failed_by_rebuild = fits_rebuild and not self.ran_loader
                self.fail("exit", self._without_requests(reason))
            case control.Leftover(path):
                self._leftovers.append(Path(path))
            case control.RunsLoader() if not self.is_dead:
                self.ran_loader = True
                self._on_news(message)
            case control.AdaptersChanged() | control.SettingChanged() | control.UsesDevice():
                if not self.is_dead:
                    self._on_news(message)
            case control.Ready() if not self.is_dead and "last words" not in self._watchers:
                self._watchers["start"].cancel()
                if self.start_seconds is None and self.started_from != "snapshot":
                    loaded = any(plan.weights.read_from_disk for plan in message.plans)
                    self.started_from = "cold" if loaded else "gms"
                self.start_seconds = self.start_seconds or time.monotonic() - self._started_at
                self.is_ready = True
                self._on_ready(self, message)

    async def _suspend(self) -> set[str]:
        await self.ask_server("release")
        self.is_ready, self._is_suspended = False, True
        answers = await asyncio.gather(*(link.call("suspend") for link in self.links))
        for link in self.links:
            await link.ended.wait()
        self._watchers["hangs"].cancel()
        self.links = []
        return {file for answer in answers for file in answer["files"]}

    async def _resume(self) -> None:
        assert self.tree.sandbox is not None
        message = control.Resume(self.id, str(self._control_socket))
        sockets = self.http_socket.parent.glob(WAKE_SOCKETS)
        await asyncio.gather(*(_wake(path, message) for path in sockets))
        await self.tree.sandbox.connect()
        await self.ask_server("prove")

    def _watch(self, name: str, watcher: Coroutine[Any, Any, None]) -> None:
        if name in self._watchers:
            self._watchers[name].cancel()
        self._watchers[name] = asyncio.create_task(watcher)

    async def _watch_exit(self) -> None:
        await wait_for_exit(self.tree.pid)
        self.fail("exit", "it exited")

    async def _watch_hangs(self) -> None:
        def on_error(reason: str) -> None:
            if not self._is_suspended:
                self.fail("exit", self._without_requests(reason))

        self.fail("hang", await HangWatch(self, self._hang_timeout, on_error).until_hung())

    async def _fail_later(self, seconds: float, cause: Cause, reason: str) -> None:
        await asyncio.sleep(seconds)
        self.fail(cause, reason)


async def _wake(path: Path, message: control.Resume) -> None:
    try:
        with closing(AsyncChannel(unix.connect(path, timeout=1), control.SUPERVISOR)) as channel:
            await channel.send(message)
            await channel.receive()
    except (OSError, ProtocolError) as error:
        raise CommandError(f"one of its processes did not resume: {error}") from error
