"""Takes a snapshot of a parked shadow, which is a shadow again as soon as it is dumped."""

import asyncio
import logging
import time
from pathlib import Path

from llm_recover.contract import operations
from llm_recover.contract.archive_summary import Summary
from llm_recover.contract.pins import FOLDER_PREFIX
from llm_recover.contract.roles import Place
from llm_recover.errors import DeviceError, SnapshotError
from llm_recover.snapshot import libraries, relocation
from llm_recover.snapshot.choice import SnapshotChoice
from llm_recover.snapshot.manifest import Images, Manifest, Weights
from llm_recover.snapshot.process import cuda, descriptors, mounts
from llm_recover.snapshot.process.criu import deadline
from llm_recover.snapshot.process.sandbox import SCRATCH
from llm_recover.supervisor.devices.integrity import checksums_of
from llm_recover.supervisor.engines import suspension
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.snapshots.tools import CUDA_TIMEOUT_SECONDS, SnapshotTools
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.system.processes import Child, anonymous_bytes, inner_pid
from llm_recover.system.units import format_bytes
from llm_recover.system.waiting import first_of

logger = logging.getLogger(__name__)


class InterruptedCaptureError(SnapshotError):
    """The shadow was needed."""


class HoldsSettingsError(SnapshotError):
    """The shadow has been given clients' settings, which no clone may inherit."""


class CorruptWeightsError(SnapshotError):
    """The weights do not match their checksums."""


class CaptureJob:
    def __init__(self, tools: SnapshotTools, engine: EngineHandle, baseline: Baseline) -> None:
        assert engine.tree.sandbox is not None
        self._tools = tools
        self._engine = engine
        self._sandbox = engine.tree.sandbox
        self._baseline = baseline
        self._compress = tools.options.snapshot_compression
        self._job_file = tools.job_file(engine.tree)
        self._interrupted = asyncio.Event()
        self._streamer: Child | None = None
        self._expected_bytes = 0

    @property
    def progress(self) -> tuple[int, int]:
        """Bytes of the processes' memory: those taken, and an estimate of all."""
        lines = self._streamer.lines if self._streamer else []
        return max(map(int, filter(str.isdecimal, lines)), default=0), self._expected_bytes

    def interrupt(self) -> None:
        self._interrupted.set()

    async def run(self, choice: SnapshotChoice) -> None:
        began = time.monotonic()
        baseline = self._baseline
        assert baseline.canary is not None
        draft = await asyncio.to_thread(choice.draft)
        try:
            images = await self._dump_and_resume(draft.path)
            weights = await self._save_weights(draft.path)
            pins = self._tools.inputs.pins
            images = await libraries.complete(images, draft.path, self._compress)
            manifest = Manifest(
                created=time.time(),
                facts=choice.wanted.facts,
                gpus=choice.wanted.gpus,
                plans=baseline.plans,
                canary=baseline.canary,
                images=images,
                weights=weights,
                inputs=pins,
                loaded=baseline.loaded or {},
                folders=choice.wanted.folders,
                contents=await relocation.digests_of_weights(pins, baseline.plans),
            )
            await choice.publish(draft, manifest)
        finally:
            await asyncio.to_thread(draft.close)
        logger.info(
            "captured %s in %.1f s: %s of processes stored in %s, and the weights in %s",
            self._engine.id,
            time.monotonic() - began,
            format_bytes(images.archive.size),
            format_bytes(images.archive.stored_size),
            format_bytes(sum(entry.archive.stored_size for entry in weights)),
        )

    async def _dump_and_resume(self, directory: Path) -> Images:
        async with self._engine.given.lock:
            if self._engine.given.has_taken_settings:
                raise HoldsSettingsError("the shadow holds settings of clients'")
            imported = await suspension.suspend(self._engine)
        if imported is None:
            raise SnapshotError(f"{self._engine.id} failed")
        try:
            await self._sandbox.disconnect()
            pids = await asyncio.to_thread(self._engine.tree.members)
            await asyncio.to_thread(descriptors.reset_outside_connections, pids)
            await asyncio.to_thread(descriptors.require_dumpable, pids, gpus_released=False)
            cuda_pids = await cuda.checkpoint(pids, CUDA_TIMEOUT_SECONDS, self._job_file)
            try:
                return await self._dump(directory, pids, cuda_pids, imported)
            finally:
                await self._restore_cuda(cuda_pids)
        finally:
            await suspension.resume(self._engine, self._tools.control_socket)

    async def _dump(
        self, directory: Path, pids: list[int], cuda_pids: list[int], imported: set[str]
    ) -> Images:
        def watch(streamer: Child) -> None:
            self._streamer = streamer

        await asyncio.to_thread(descriptors.require_dumpable, pids, gpus_released=True)
        # Files in its scratch folder are in the snapshot, and pinned copies are made anew.
        inputs = self._tools.inputs
        covered = f"{SCRATCH.parent}/", f"{inputs.store}/{FOLDER_PREFIX}"
        loaded = await asyncio.to_thread(
            libraries.survey, pids, imported, covered, inputs.environment
        )
        unused_mounts = await asyncio.to_thread(mounts.unused, pids)
        folders = await asyncio.to_thread(mounts.folders_needed, pids)
        leader = self._engine.tree.pid
        stdin, stdout = (str(Path(f"/proc/{leader}/fd/{n}").readlink()) for n in (0, 1))
        inner_pids = [inner_pid(pid) for pid in cuda_pids]
        self._expected_bytes = sum(map(anonymous_bytes, pids))
        dump = self._tools.criu.dump(
            leader,
            self._sandbox.network,
            directory / "images",
            self._compress,
            watch,
            unused_mounts,
        )
        archive = await first_of(dump, self._interrupted.wait())
        if not isinstance(archive, Summary):
            raise InterruptedCaptureError("the shadow was needed")
        return Images(
            archive,
            stdin,
            stdout,
            inner_pids,
            loaded.stamps,
            cached=loaded.cached,
            carried=loaded.carried,
            folders=folders,
        )

    async def _restore_cuda(self, pids: list[int]) -> None:
        try:
            if not self._engine.is_dead:
                await cuda.restore(pids, {}, CUDA_TIMEOUT_SECONDS, self._job_file)
        except DeviceError as error:
            self._engine.fail("exit", str(error))
            raise

    async def _save_weights(self, directory: Path) -> list[Weights]:
        """By the shadow, which has a CUDA context already. It can be promoted meanwhile."""
        options = self._tools.options

        def saving(number: int, place: Place) -> operations.SaveWeights:
            path = directory / f"weights-{number}"
            return operations.SaveWeights(place, str(path), self._compress)

        async with deadline("saving the weights", options.start_timeout):
            archives = await self._engine.links.ask_ranks(saving)
            checksums = await checksums_of(self._engine)
        if self._baseline.checksums and checksums != self._baseline.checksums:
            raise CorruptWeightsError("the weights no longer match their checksums")
        layouts = self._tools.gms.layouts
        if len(layouts) != len(archives):
            raise SnapshotError("GMS no longer holds the weights")
        return list(map(Weights, archives, layouts, checksums))
