"""Restores a clone from a snapshot and, in parallel, the weights if GMS has none."""

import asyncio
import logging
import time
from contextlib import ExitStack

import msgspec

from llm_recover.contract.plans import RankPlan
from llm_recover.errors import SnapshotError, UnusableSnapshotError
from llm_recover.gms.client import server_for
from llm_recover.gms.protocol import SetKey
from llm_recover.snapshot import libraries
from llm_recover.snapshot.choice import SnapshotChoice
from llm_recover.snapshot.process import cuda, helper, mounts
from llm_recover.snapshot.process.criu import Stream, deadline
from llm_recover.snapshot.refill import Refill
from llm_recover.supervisor.engines import suspension
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.snapshots.plain_images import PlainImages, in_memory
from llm_recover.supervisor.snapshots.tools import CUDA_TIMEOUT_SECONDS, SnapshotTools
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.system import scarcity
from llm_recover.system.processes import Child, inner_pid

logger = logging.getLogger(__name__)


class RestoreJob:
    def __init__(
        self, tools: SnapshotTools, choice: SnapshotChoice, plain: PlainImages, baseline: Baseline
    ) -> None:
        snapshot = choice.current
        if snapshot is None:
            raise UnusableSnapshotError("the snapshot has been rejected")
        self._found = choice.found
        self._plain = plain
        self._tools = tools
        self._gms = tools.gms
        self._baseline = baseline
        self._snapshot = snapshot
        self._directory = snapshot.opened
        self._manifest = snapshot.manifest
        self._moves = cuda.device_map(self._manifest.gpus, choice.wanted.gpus)

    async def prepare(self) -> None:
        await self._tools.inputs.inherit(self._found.pins)  # another replica may have taken it
        if not self._baseline.plans:
            await self._inherit_baseline()

    async def _inherit_baseline(self) -> None:
        """For a replica that starts from the snapshot, on this machine's GPUs and GMS."""
        manifest = self._manifest
        baseline = self._baseline
        plans = []
        for plan in self._found.plans:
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
        baseline.plans = plans
        baseline.canary = manifest.canary
        baseline.loaded = manifest.loaded
        baseline.checksums = [entry.checksum for entry in manifest.weights]

    async def run(self, engine: EngineHandle) -> None:
        began = time.monotonic()
        is_warm = await self._gms.has(self._baseline.weights)
        if is_warm:
            await self._require_same_layout()
        elif engine.assignment.beside_primary:  # there is no room for a second copy
            raise SnapshotError("GMS no longer holds the weights")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._restore_tree(engine.tree))
                # Meanwhile, since the clone does nothing until it is resumed.
                tasks.create_task(
                    asyncio.to_thread(libraries.require_unchanged, self._found.stamps)
                )
                if not is_warm:
                    tasks.create_task(self._refill(engine.assignment.timeout))
        except ExceptionGroup as failures:
            # A changed library says more than the error that it causes in CRIU.
            await asyncio.to_thread(libraries.require_unchanged, self._found.stamps)
            raise failures.exceptions[0] from None
        seconds = time.monotonic() - began
        logger.info("restored %s (pid %d) in %.2f s", engine.id, engine.tree.pid, seconds)
        engine.watch_processes()
        try:
            await suspension.resume(engine, self._tools.control_socket)
        finally:
            if engine.is_dead and not engine.is_ready:
                self._plain.drop(f"the clone {engine.id} has failed")

    async def _restore_tree(self, tree: ProcessTree) -> None:
        images = self._manifest.images
        sandbox = tree.sandbox
        assert sandbox is not None
        await asyncio.to_thread(mounts.make_missing, images.folders)
        with ExitStack() as opened:
            carried = await scarcity.retry_in_thread(
                libraries.open_carried, images, self._directory, opened
            )
            await self._run_criu(
                tree, {images.stdin: tree.stdin, images.stdout: tree.stdout, **carried}
            )
        await scarcity.retry(lambda: sandbox.bring_in_mounts(tree.pid))
        if images.cuda_pids:
            pids = await scarcity.retry_in_thread(_by_inner_pid, tree)
            if missing := set(images.cuda_pids) - pids.keys():
                raise SnapshotError(f"the restored processes {sorted(missing)} have died")
            users = [pids[pid] for pid in images.cuda_pids]
            await cuda.restore(users, self._moves, CUDA_TIMEOUT_SECONDS, self._tools.job_file(tree))

    async def _run_criu(self, tree: ProcessTree, replacements: dict[str, int]) -> None:
        assert tree.sandbox is not None
        restore = self._tools.criu.restore
        if directory := await self._plain.whole():
            try:
                await restore(directory, tree.sandbox.network, replacements, tree.adopt)
                return
            except SnapshotError as error:
                self._plain.drop(str(error))
                if tree.pid:
                    raise
        stream = Stream(self._directory / "images", self._manifest.images.archive.index_checksum)
        async with in_memory(self._snapshot) as directory:
            await restore(directory or stream, tree.sandbox.network, replacements, tree.adopt)

    async def _refill(self, timeout: float) -> None:
        archives = self._manifest.weight_archives.items()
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
