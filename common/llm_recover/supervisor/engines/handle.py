"""The supervisor's handle on one engine: it notices the failure, and gives the commands.

Over several hosts, each supervisor has one for the part of the engine that runs there.
"""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from llm_recover.contract import control, operations
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.kv_events import KvEvents
from llm_recover.contract.plans import RankPlan, Source
from llm_recover.contract.roles import Role
from llm_recover.errors import RecoverError
from llm_recover.gms.protocol import SetKey
from llm_recover.policy.events import Cause
from llm_recover.policy.symptoms import Symptoms
from llm_recover.supervisor.engines.given import GivenState
from llm_recover.supervisor.engines.hangs import HangWatch
from llm_recover.supervisor.engines.link import Link
from llm_recover.supervisor.engines.links import Links
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.engines.scratch import Scratch
from llm_recover.supervisor.engines.witness import Witness, describe_end
from llm_recover.system import scarcity, tasks, tracebacks
from llm_recover.system.processes import is_outside, peek_exit_status
from llm_recover.system.waiting import running_sleep, running_timeout

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 15

ResultT = TypeVar("ResultT")


class Observer(Protocol):
    """Hears of an engine's first failure, of whatever kind, and of nothing after that."""

    def engine_ready(self, engine: "EngineHandle", ready: control.Ready) -> None: ...

    def engine_failed(self, engine: "EngineHandle", cause: Cause, reason: str) -> None: ...

    def engine_ran_loader(self, engine: "EngineHandle", reason: str) -> None: ...

    def hear(self, news: control.News) -> None: ...

    def lend_kv(self, engine: "EngineHandle", link: Link, request: control.BorrowKv) -> None: ...

    def publish(self, engine: "EngineHandle", events: KvEvents) -> None: ...


class EngineHandle:
    def __init__(
        self,
        assignment: control.Assignment,
        source: Source,
        tree: ProcessTree,
        hang_timeout: float,
        observer: Observer,
    ) -> None:
        self.id = assignment.engine
        self.assignment = assignment
        self.started_from = source
        self.tree = tree
        self._http_socket = Path(assignment.http_socket)
        # That of a sandbox is in a file system of its own.
        self.scratch = None if tree.sandbox else Scratch(self._http_socket)
        self.links = Links()
        self.given = GivenState()
        self.plans: list[RankPlan] = []  # as it has reported them
        self.written_sets: list[SetKey] = []
        self.steps_elsewhere: dict[str, dict[int, int]] = {}
        self.start_seconds: float | None = None
        self.failure: str | None = None  # unless it was ended on purpose
        self.symptoms = Symptoms()  # complete when the observer hears of the failure
        self.is_ready = False
        self.is_promoting = False
        self.has_exited = asyncio.Event()
        self.is_suspended = False
        self.is_dead = False
        self.was_killed = False
        self.has_served = False
        self.ran_loader = False
        self.failed_by_rebuild = False
        self._hang_timeout = hang_timeout
        self._hang_watch = HangWatch(self, hang_timeout, self._fail_with_report)
        self._observer = observer
        self._started_at = asyncio.get_running_loop().time()
        self._has_api = not assignment.rendezvous or assignment.rendezvous.seat.has_api
        self._awaits_last_words = False
        self._witness = Witness()
        self._leftovers: list[Path] = []
        self._watchers: set[asyncio.Task[None]] = set()
        too_slow = f"it did not start within {assignment.timeout:g} s"
        self._start_deadline = self._watch(self._fail_later(assignment.timeout, "hang", too_slow))

    @property
    def pids(self) -> list[int]:
        """The processes that it needs, from the outermost on."""
        links = sorted(self.links, key=lambda link: (link.role is not Role.SERVER, link.pid))
        pids = [link.pid for link in links]
        leader_is_our_init = self.tree.sandbox and links
        if self.tree.pid and not leader_is_our_init:
            pids.insert(0, self.tree.pid)
        return list(dict.fromkeys(pids))

    @property
    def steps_here(self) -> dict[int, int]:
        return self._hang_watch.steps_here

    @property
    def http_socket(self) -> Path:
        if self.scratch:
            return self.scratch.http_socket
        return self.tree.outside_path(self._http_socket)

    @property
    def last_output(self) -> str:
        """Whole if it failed to start. Later its lines may quote requests."""
        output = b"".join(self.tree.last_output).decode(errors="replace")
        return output if self.start_seconds is None else tracebacks.only_frames(output)

    def watch_processes(self) -> None:
        self._watch(self._watch_exit())
        self._watch(self._watch_hangs())
        self._watch(self._witness.count_memory_kills())

    async def serve_lifeline(self, link: Link) -> None:
        # An id alone proves nothing: a killed supervisor in this folder gave out the same ones.
        if await scarcity.retry_call(is_outside, link.pid, self.tree.pid):
            logger.warning("refused %s, which was not started as a part of %s", link, self.id)
            return
        if link.version != control.VERSION:
            self.fail("exit", "it has a release of llm-recover that cannot work with this one")
        if self.is_dead:
            return
        self.links.add(link)
        if self.tree.tether:  # a process that has joined gets a tether of its own
            self.tree.tether.spare_trackers()
        with tasks.must_not_fail():
            receive = functools.partial(self._receive, link)
            await link.serve(self.assignment, receive, functools.partial(self._died, link))
            if not self.is_suspended:
                self._lost(link)

    def become_ready(self, plans: list[RankPlan]) -> None:
        """Once each of its API servers has reported, on whichever host. `plans` are all ranks'."""
        self._start_deadline.cancel()
        self.tree.end_start()
        if self.scratch:
            self.scratch.hold_http_socket()
        if self.start_seconds is None:
            self.start_seconds = asyncio.get_running_loop().time() - self._started_at
            if self.started_from != "snapshot":  # a shared GMS may have spared it the load
                has_loaded = any(plan.weights.read_from_disk for plan in plans)
                self.started_from = "cold" if has_loaded else "gms"
        self.plans = plans
        self.links.rank_count = sum(plan.weights.host == self.assignment.host for plan in plans)
        self.is_ready = True

    def fail(self, cause: Cause, reason: str) -> None:
        if not self.is_dead:
            self.is_dead = True
            has_hung = cause == "hang"
            pids = self.pids
            if has_hung:  # any process can hold the others up, but listing them takes time
                with suppress(OSError):
                    pids += self.tree.members()
            self.symptoms = self._witness.symptoms(pids, has_hung)
            if self.symptoms.exit_status is not None and reason.endswith((" died", " exited")):
                reason += describe_end(self.symptoms)
            with tasks.must_not_fail():
                self._observer.engine_failed(self, cause, reason)

    async def require(self, work: Awaitable[ResultT], what: str, timeout: float) -> ResultT | None:
        """The result of commands that the engine must not fail. If it does, it is dead."""
        try:
            async with running_timeout(timeout):
                result = await work
        except TimeoutError:
            self.fail("hang", f"it did not {what} within {timeout:g} s")
        except (RecoverError, OSError) as error:
            self._fail_with_report(str(error))
        return None if self.is_dead else result

    async def promote(self, timeout: float, kv_verdict: KvVerdict) -> Promotion | None:
        # A little less, so that the engine's reason for giving up arrives before the deadline.
        command = self.links.ask_server(operations.Promote(0.9 * timeout, kv_verdict))
        self.is_promoting = True
        promotion = await self.require(command, "take over", timeout)
        self.is_promoting = False
        return promotion

    async def connect(self, timeout: float) -> None:
        self.is_promoting = True
        command = self.links.ask_server(operations.Connect())
        await self.require(command, "connect its KV cache", timeout)
        self.is_promoting = False

    async def is_healthy(self) -> bool:
        if self._has_api:
            check = self.links.ask_server(operations.Check())
            await self.require(check, "answer", self._hang_timeout)
        return not self.is_dead

    async def has_work(self) -> bool:
        """A scheduler that does not answer is left to the watch for hangs."""
        try:
            return self._has_api and await self.links.ask_server(operations.Ping())
        except RecoverError:
            return True

    def kill(self) -> None:
        """Stop every process that could still answer a request. `destroy` does the rest."""
        self.is_dead = True
        self.was_killed = True
        for link in self.links:
            link.close()
        if not self.links:
            self.tree.kill(self.pids)
        for watcher in self._watchers:
            watcher.cancel()

    async def destroy(self) -> int | None:
        status = await self.tree.destroy()
        if self.scratch:
            await asyncio.to_thread(self.scratch.close)
            for path in self._leftovers:
                path.unlink(missing_ok=True)
        self.has_exited.set()
        return status

    def _died(self, link: Link, exit_status: int | None) -> None:
        self._witness.note_exit(exit_status)
        if self.is_suspended:  # otherwise the end of its lifeline follows, after its last messages
            self._lost(link)

    def _lost(self, link: Link) -> None:
        self._witness.note_exit(peek_exit_status(link.pid))
        if self.assignment.is_shadow or self.start_seconds is not None:
            self.fail("exit", f"{link} died")
        elif not self.is_dead and not self._awaits_last_words:
            # A first engine that fails to start often ends its workers before it says why.
            self._awaits_last_words = True
            self._watch(self._fail_later(_LAST_WORDS_SECONDS, "exit", f"{link} died"))

    def _receive(self, link: Link, message: control.ToSupervisor) -> None:
        if isinstance(message, control.Leftover):
            self._leftovers.append(Path(message.path))
        if isinstance(message, control.WritesWeights):
            self.written_sets.append(message.key)
        if self.is_dead:
            return
        match message:
            case control.Fatal(reason, fits_rebuild):
                self.failed_by_rebuild = fits_rebuild and not self.ran_loader
                self._fail_with_report(reason)
            case control.RunsLoader(reason):
                self.ran_loader = True
                self._observer.engine_ran_loader(self, reason)
            case _ if isinstance(message, control.News):
                self._observer.hear(message)
            case control.BorrowKvPages() | control.BorrowKvTable():
                self._observer.lend_kv(self, link, message)
            case KvEvents():
                self._observer.publish(self, message)
            case control.Ready() if not self._awaits_last_words:
                self._start_deadline.cancel()
                self._observer.engine_ready(self, message)

    def _fail_with_report(self, report: str) -> None:
        self._witness.note_report(report)
        if self.has_served or self.given.has_taken_settings:  # a message may quote a request
            headline, _, details = report.partition("\n")
            report = f"{headline.partition(': ')[0]}\n{tracebacks.only_frames(details)}"
        self.fail("exit", report)

    def _watch(self, watcher: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = tasks.spawn(watcher)
        self._watchers.add(task)
        return task

    async def _watch_exit(self) -> None:
        await self.tree.until_leader_exits()
        for link in self.links:
            if link.pid == self.tree.pid:
                await link.ended.wait()  # its last message may name an error
        self.fail("exit", "it exited")

    async def _watch_hangs(self) -> None:
        self.fail("hang", await self._hang_watch.until_hung())

    async def _fail_later(self, seconds: float, cause: Cause, reason: str) -> None:
        await running_sleep(seconds)
        self.fail(cause, reason)
