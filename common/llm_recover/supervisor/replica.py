"""Carries out the policy's actions, and turns what happens into its events."""

import asyncio
import logging
import os
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, Literal

from llm_recover.engine import control
from llm_recover.engine.canary import Canary
from llm_recover.engine.plugin import EnginePlugin, Service
from llm_recover.errors import GmsError, UsageError
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.options import Options
from llm_recover.supervisor import policy
from llm_recover.supervisor.engine import Cause, Engine
from llm_recover.supervisor.gms import Gms
from llm_recover.supervisor.policy import Phase, Policy
from llm_recover.supervisor.process_tree import ProcessTree
from llm_recover.supervisor.recoveries import Recoveries
from llm_recover.supervisor.run_dir import RunDir

logger = logging.getLogger(__name__)

# Backing the KV cache may have to wait for the driver to reclaim the dead engine's memory.
_PROMOTION_TIMEOUT_SECONDS = 60
# Cleaning up after a killed engine is the resource tracker's job here, not a leak to warn of.
_QUIET_TRACKER = "ignore:resource_tracker:UserWarning"

_SHOWN_AS: dict[Phase, Literal["starting", "serving", "parked"]] = {
    Phase.STARTING: "starting",
    Phase.PARKED: "parked",
    Phase.PROMOTING: "parked",
    Phase.SERVING: "serving",
}


class Replica:
    def __init__(
        self,
        command: Sequence[str],
        plugin: EnginePlugin,
        service: Service,
        options: Options,
        run_dir: RunDir,
        gms: Gms,
        gateway: Gateway,
    ) -> None:
        self._command, self._plugin, self._service = command, plugin, service
        self._options, self._run_dir, self._gms, self._gateway = options, run_dir, gms, gateway
        self.engines: dict[str, Engine] = {}
        self.ended = asyncio.Event()
        self.stopping = False
        self.exit_status = 0
        self._policy = Policy(options.shadows)
        self._recoveries = Recoveries()
        self._tasks: set[asyncio.Task[None]] = set()
        self._canary: Canary | None = None
        self._plans: list[control.RankPlan] = []
        self._last_failure = ""
        self._alert: str | None = None

    def begin(self) -> None:
        self._act(self._policy.begin())

    async def stop(self) -> None:
        self._act(self._policy.stop())
        while self._tasks:
            await asyncio.wait(self._tasks)

    def engine_ready(self, engine: Engine, ready: control.Ready) -> None:
        if self._policy.phases[engine.id] is not Phase.STARTING:
            return  # it failed while this message was on its way
        if mismatch := ready.canary.mismatch(self._canary or ready.canary):
            engine.fail("exit", f"it failed the canary: {mismatch}")
            return
        self._canary = self._canary or ready.canary
        if not self._plans or engine.assignment.reload_weights:
            self._plans = ready.plans
            self._spawn(self._hold_weights())
        if engine.assignment.is_shadow:
            logger.info("%s is parked after %.1f s", engine.id, engine.start_seconds)
            self._alert = None
            self._gateway.awaiting_shadow &= not engine.assignment.beside_primary
        self._act(self._policy.ready(engine.id))

    def status(self) -> control.Status:
        engines = [
            control.EngineStatus(e.id, _SHOWN_AS[phase], e.started_from, e.pids, e.start_seconds)
            for e in self.engines.values()
            if (phase := self._policy.phases[e.id]) in _SHOWN_AS
        ]
        state: Literal["starting", "serving", "recovering", "stopping"] = "serving"
        if self.stopping:
            state = "stopping"
        elif not self._policy.in_phase(Phase.SERVING):
            state = "recovering" if self._policy.has_served else "starting"
        return control.Status(
            state,
            str(self._service.endpoint),
            os.getpid(),
            engines,
            self._gms.status(),
            list(self._recoveries.finished),
            [self._alert] if self._alert else [],
        )

    def _act(self, actions: list[policy.Action]) -> None:
        for action in actions:
            match action:
                case policy.Start():
                    self._spawn(self._start(action))
                case policy.Promote(engine):
                    self._spawn(self._promote(self.engines[engine]))
                case policy.Route(engine, rung):
                    self._route(self.engines[engine], rung)
                case policy.Hold():
                    self._gateway.switch.hold()
                case policy.Kill(engine):
                    if engine in self.engines:
                        self.engines[engine].kill()
                    self._spawn(self._destroy(engine))
                case policy.BackOff(seconds):
                    self._alert = f"no shadow could be prepared: {self._last_failure}"
                    logger.error("%s; trying again in %g s", self._alert, seconds)
                    asyncio.get_running_loop().call_later(
                        seconds, lambda: self._act(self._policy.retry())
                    )
                case policy.GiveUp():
                    self.exit_status = 1
                    self.ended.set()

    async def _start(self, start: policy.Start) -> None:
        try:
            await self._gms.ensure_running()
            if start.reload_weights:
                await self._gms.discard_weights()
            else:
                await self._gms.require([plan.weights for plan in self._plans])
            if self._policy.phases.get(start.engine) is Phase.STARTING:
                self._launch(start)
        except (GmsError, UsageError) as error:
            self._failed(start.engine, str(error))

    def _launch(self, start: policy.Start) -> None:
        scratch = self._run_dir.scratch(start.engine)
        scratch.mkdir(mode=0o700)
        assignment = control.Assignment(
            engine=start.engine,
            http_socket=str(scratch / "http.sock"),
            endpoint=self._service.endpoint,
            gms_sockets=[str(path) for path in self._gms.sockets],
            timeout=self._options.start_timeout,
            shadows=self._options.shadows,
            shadow_memory=self._options.shadow_memory,
            plans=self._plans,
            reload_weights=start.reload_weights,
            beside_primary=start.beside_primary,
        )
        environment = {
            **os.environ,
            **self._plugin.environment(scratch),
            "PYTHONUNBUFFERED": "1",  # we end engines with SIGKILL, which flushes nothing
            "PYTHONWARNINGS": ",".join(filter(None, [_QUIET_TRACKER, os.getenv("PYTHONWARNINGS")])),
            control.ENGINE_VARIABLE: start.engine,
            control.SOCKET_VARIABLE: str(self._run_dir.control_socket),
        }
        tree = ProcessTree(start.engine, self._command, environment)
        self.engines[start.engine] = Engine(
            assignment, tree, self._options.hang_timeout, self._engine_failed
        )
        logger.info("starting %s (pid %d)", start.engine, tree.pid)

    async def _promote(self, engine: Engine) -> None:
        self._recoveries.mark("wait_for_engine")
        phases = await engine.command("promote", _PROMOTION_TIMEOUT_SECONDS)
        if phases is None:
            self._recoveries.mark("failed_promotion")
            return
        self._recoveries.mark("signal_engine", phases)
        self._act(self._policy.promoted(engine.id))

    def _route(self, engine: Engine, rung: policy.Rung | None) -> None:
        upstream = Upstream(Path(engine.assignment.http_socket), engine.is_healthy)
        self._gateway.switch.route_to(upstream)
        if rung is None:
            logger.info("%s is serving on %s", engine.id, self._service.endpoint)
        else:
            # Only now: until the promotion, the dead engine's memory may have been needed.
            for dying in self.engines.keys() & self._policy.in_phase(Phase.DYING):
                self.engines[dying].tree.step_aside()
            self._recoveries.mark("switch")
            self._recoveries.finish(rung, engine.id)

    def _engine_failed(self, engine: Engine, cause: Cause, reason: str) -> None:
        was_serving = self._policy.phases[engine.id] is Phase.SERVING
        if was_serving:
            self._recoveries.begin(cause, reason)
        self._failed(engine.id, reason)
        if was_serving:
            self._recoveries.mark("cut_off")

    def _failed(self, engine: str, reason: str) -> None:
        logger.error("%s failed: %s", engine, reason.rstrip())
        self._last_failure = f"{engine}: " + reason.partition("\n")[0]
        self._act(self._policy.failed(engine))

    async def _destroy(self, name: str) -> None:
        if engine := self.engines.get(name):
            status = await engine.destroy()
            del self.engines[name]
            if self.exit_status and status is not None and status > 0:
                self.exit_status = status
            if engine.failure:
                self._keep_output(engine)
        self._act(self._policy.gone(name))

    def _keep_output(self, engine: Engine) -> None:
        verdict = f"{engine.id} failed: {engine.failure}\n".encode()
        try:
            self._run_dir.failure_log.touch(mode=0o600)  # an engine's last words may quote prompts
            self._run_dir.failure_log.write_bytes(b"".join([*engine.tree.last_output, verdict]))
        except OSError as error:
            logger.warning("could not keep the output of %s: %s", engine.id, error)

    async def _hold_weights(self) -> None:
        try:
            await self._gms.hold([plan.weights for plan in self._plans])
        except GmsError as error:
            logger.error("the weights will not outlive the engine: %s", error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            # The policy would wait for ever for the event that this task owed it.
            logger.error("the supervisor failed", exc_info=task.exception())
            self.exit_status = 1
            self.ended.set()
