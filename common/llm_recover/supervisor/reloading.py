"""A reload, from the operator's request until one of the two commands has been cleared away."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable

from llm_recover.contract import control, operations
from llm_recover.errors import RecoverError
from llm_recover.policy import Phase, events
from llm_recover.supervisor.handover import require_successor
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.reload.preparation import prepare
from llm_recover.supervisor.reload.trial import Trial
from llm_recover.supervisor.replica import Replica
from llm_recover.system.waiting import ends_within, first_of

logger = logging.getLogger(__name__)

# Without a client's answer by then, the new engine is asked for one. Sooner would lengthen a pause.
_CLIENTS_TURN_SECONDS = 1
_ERROR = re.compile(r"(error|exception): ", re.IGNORECASE)
_QUOTED_LINES = 4
_LONGEST_QUOTED_LINE = 500
_POLL_SECONDS = 0.005


class Reloading:
    """`progress` is a sentence for the operator."""

    def __init__(self, replica: Replica, request: control.Reload) -> None:
        self._replica = replica
        self._request = request
        self._is_cancelled = asyncio.Event()
        self._doing: str | None = "checking the command"

    @property
    def progress(self) -> str:
        return self._doing or self._replica.policy.waiting_for or "finishing"

    def cancel(self) -> None:
        """It has no effect once the old engine has made way."""
        self._is_cancelled.set()

    async def why_it_fails(self) -> str | None:
        """Carries it out. None once the new command serves."""
        try:
            await self._run()
        except (RecoverError, OSError) as error:
            logger.warning("no reload: %s", str(error).partition("\n")[0])
            return str(error)
        return None

    async def _run(self) -> None:
        replica = self._replica
        self._require_serving()
        old = replica.launcher
        old_weights = replica.baseline.weights
        new = await first_of(prepare(self._request, old, replica.baseline), self._until_unwanted())
        if not isinstance(new, Launcher):
            raise RecoverError("the reload was cancelled")
        trial = Trial(new)
        try:
            self._require_serving()
            await self._try(trial)
        finally:
            if replica.launcher is not new:
                await self._undo(trial)
        if replica.launcher is not new:
            raise RecoverError(self._explain(trial))
        logger.info("%s has answered, so the reload stands", trial.name)
        self._doing = "letting go of the old command"
        await replica.settle_after_reload()
        await self._until_the_killed_are_gone()
        await new.gms.evict_unused(plan.key for plan in old_weights)
        if old.snapshots:
            await old.snapshots.retire("a reload has replaced its command")
        await old.close()

    def _require_serving(self) -> None:
        if self._replica.is_stopping or not self._replica.gateway.switch.is_open:
            raise RecoverError("the replica is not serving, or a handover is under way")

    async def _try(self, trial: Trial) -> None:
        replica = self._replica
        replica.trial = trial
        self._doing = None
        replica.report(events.ReloadAsked())
        try:
            await self._unless_over(trial, trial.is_ready.wait())
            await self._unless_over(trial, trial.launcher.inputs.take_downloads())
            await self._unless_over(trial, self._hand_over(trial))
        except RecoverError as error:
            replica.report(events.ReloadCancelled(str(error)))
        self._doing = None
        await first_of(trial.has_ended.wait(), replica.ended.wait(), self._get_an_answer(trial))

    async def _unless_over(self, trial: Trial, work: Awaitable[object]) -> None:
        await first_of(work, trial.has_ended.wait(), self._until_unwanted())
        if trial.has_ended.is_set() or self._is_cancelled.is_set() or self._replica.ended.is_set():
            raise RecoverError("the reload was cancelled")

    async def _until_unwanted(self) -> None:
        await first_of(self._is_cancelled.wait(), self._replica.ended.wait())

    async def _hand_over(self, trial: Trial) -> None:
        replica = self._replica
        gateway = replica.gateway
        timeout = self._request.timeout
        await gateway.renew_certificate()
        await require_successor(replica, trial.name)
        self._require_serving()
        why_they_stay = trial.changes.why_requests_stay
        if why_they_stay:
            self._doing = f"requests finish on the old engine, since {why_they_stay}"
        else:
            self._doing = "handing the requests over"
        logger.info("%s", self._doing)
        with gateway.switch.paused() as upstream:

            def count_bound() -> int:
                return gateway.count_bound_to(upstream, may_move=not why_they_stay)

            await ends_within(timeout, self._until_none(count_bound))
            await require_successor(replica, trial.name)
            if bound := count_bound():
                raise RecoverError(
                    f"{bound} request(s) were still open after {timeout:g} s; raise --timeout"
                )
            replica.report(events.ReloadDue(trial.changes.why_no_kv))

    async def _get_an_answer(self, trial: Trial) -> None:
        """It never returns: the answer ends the trial."""
        replica = self._replica
        await replica.gateway.switch.until_open()
        await asyncio.sleep(_CLIENTS_TURN_SECONDS)
        assert trial.candidate is not None
        if not replica.client_state.settings.may_pause:
            asking = trial.candidate.links.ask_server(operations.Answer())
            await trial.candidate.require(asking, "answer", replica.launcher.options.hang_timeout)
        if replica.roster.phase_of(trial.candidate.id) is Phase.SERVING:
            replica.report(events.Answered())
        await asyncio.Event().wait()

    async def _undo(self, trial: Trial) -> None:
        self._doing = None
        await self._until_the_killed_are_gone()
        if trial.candidate:
            await trial.launcher.gms.evict_unused(trial.candidate.written_sets)
        await trial.launcher.close()
        await first_of(self._replica.gateway.switch.until_open(), self._replica.ended.wait())

    async def _until_the_killed_are_gone(self) -> None:
        for engine in [engine for engine in self._replica.engines.values() if engine.was_killed]:
            await engine.has_exited.wait()

    @staticmethod
    async def _until_none(count: Callable[[], int]) -> None:
        while count():
            await asyncio.sleep(_POLL_SECONDS)

    def _explain(self, trial: Trial) -> str:
        if self._replica.ended.is_set():
            return f"the replica has stopped: {trial.failure or self._replica.ending}"
        explanation = f"the old command serves on, since {trial.failure}"
        if trial.candidate and trial.candidate.failure:
            lines = trial.candidate.last_output.splitlines()
            # Libraries go on printing as the process ends.
            last_error = max((n for n, line in enumerate(lines) if _ERROR.search(line)), default=-1)
            lines = (lines[: last_error + 1] or lines)[-_QUOTED_LINES:]
            explanation += "".join(f"\n  {line[:_LONGEST_QUOTED_LINE]}" for line in lines)
        return explanation
