"""Restores a clone from a snapshot and, in parallel, the weights if GMS has none."""

import asyncio
import logging
import time

import msgspec

from llm_recover.contract.plans import RankPlan
from llm_recover.errors import SnapshotError, UnusableSnapshotError
from llm_recover.gms.client import server_for
from llm_recover.gms.protocol import SetKey
from llm_recover.snapshot import dependencies
from llm_recover.snapshot.process import cuda, helper
from llm_recover.snapshot.process.criu import deadline
from llm_recover.snapshot.refill import Refill
from llm_recover.snapshot.store import Snapshot
from llm_recover.supervisor.engines import suspension
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.snapshots.tools import CUDA_TIMEOUT_SECONDS, SnapshotTools
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.system import scarcity
from llm_recover.system.processes import Child, inner_pid

logger = logging.getLogger(__name__)


class RestoreJob:
    def __init__(
        self, tools: SnapshotTools, snapshot: Snapshot, gpus: cuda.Gpus, baseline: Baseline
    ) -> None:
        self._tools = tools
        self._gms = tools.gms
        self._baseline = baseline
        self._directory = snapshot.opened
        self._manifest = snapshot.manifest
        self._moves = cuda.device_map(self._manifest.gpus, gpus)

    async def inherit_baseline(self) -> None:
        """For a replica that starts from the snapshot, on this machine's GPUs and GMS."""
        manifest = self._manifest
        baseline = self._baseline
        plans = []
        for plan in manifest.plans:
            key = plan.weights.key
            device = self._moves.get(key.device, key.device)
            server = await scarcity.retry_in_thread(server_for, self._gms.sockets, device)
            weights = msgspec.structs.replace(
                plan.weights,
                gms_socket=str(server),
                key=SetKey(device, key.fingerprint),
                read_from_disk=False,
            )
            plans.append(RankPlan(weights, plan.kv))
        await self._tools.inputs.inherit(manifest.inputs or [])
        baseline.plans = plans
        baseline.canary = manifest.canary
        baseline.loaded = manifest.loaded
        baseline.checksums = [entry.checksum for entry in manifest.weights]

    async def run(self, engine: EngineHandle) -> None:
        began = time.monotonic()
        await asyncio.to_thread(dependencies.require_unchanged, self._manifest.images.files)
        is_warm = await self._gms.has(self._baseline.weights)
        if is_warm:
            await self._require_same_layout()
        elif engine.assignment.beside_primary:  # there is no room for a second copy
            raise SnapshotError("GMS no longer holds the weights")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._restore_tree(engine.tree))
                if not is_warm:
                    tasks.create_task(self._refill(engine.assignment.timeout))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        seconds = time.monotonic() - began
        logger.info("restored %s (pid %d) in %.2f s", engine.id, engine.tree.pid, seconds)
        engine.watch_processes()
        await suspension.resume(engine, self._tools.control_socket)

    async def _restore_tree(self, tree: ProcessTree) -> None:
        images = self._manifest.images
        assert tree.sandbox is not None
        pipes = {images.stdin: tree.stdin, images.stdout: tree.stdout}
        archive = self._directory / "images"
        checksum = images.archive.index_checksum
        await self._tools.criu.restore(archive, checksum, tree.sandbox.network, pipes, tree.adopt)
        if images.cuda_pids:
            pids = await scarcity.retry_in_thread(_by_inner_pid, tree)
            if missing := set(images.cuda_pids) - pids.keys():
                raise SnapshotError(f"the restored processes {sorted(missing)} have died")
            users = [pids[pid] for pid in images.cuda_pids]
            await cuda.restore(users, self._moves, CUDA_TIMEOUT_SECONDS)

    async def _refill(self, timeout: float) -> None:
        archives = list(self._manifest.archives.items())[1:]
        ranks = [
            Refill(str(self._directory / name), saved.index_checksum, p.gms_socket, p.key, p.label)
            for (name, saved), p in zip(archives, self._baseline.weights, strict=True)
        ]
        command = helper.command("refill", msgspec.json.encode(ranks).decode(), timeout)
        refill = await scarcity.retry_call(Child, command)
        try:
            async with deadline("refilling GMS", timeout):
                if status := await refill.wait():
                    raise helper.failure(status, refill.lines)
        finally:
            await refill.close()
        await self._gms.hold(self._baseline.weights)
        await self._require_same_layout()

    async def _require_same_layout(self) -> None:
        if not self._gms.layouts:
            await self._gms.hold(self._baseline.weights)
        if self._gms.layouts != [entry.layout for entry in self._manifest.weights]:
            raise UnusableSnapshotError("GMS holds its weights in another layout")


def _by_inner_pid(tree: ProcessTree) -> dict[int, int]:
    return {inner_pid(pid): pid for pid in tree.members()}
