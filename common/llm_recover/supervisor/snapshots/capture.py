"""Takes a snapshot of a parked shadow, which is a shadow again as soon as it is dumped."""

import asyncio
import logging
import time
from pathlib import Path

import msgspec

from llm_recover.archive.files import Summary
from llm_recover.contract.pins import FOLDER_PREFIX
from llm_recover.errors import DeviceError, SnapshotError
from llm_recover.options import Options
from llm_recover.snapshot import dependencies
from llm_recover.snapshot.choice import SnapshotChoice
from llm_recover.snapshot.manifest import Images, Manifest, Weights
from llm_recover.snapshot.process import cuda, descriptors
from llm_recover.snapshot.process.criu import Criu, deadline
from llm_recover.snapshot.process.sandbox import SCRATCH
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs
from llm_recover.system.processes import Child, anonymous_bytes, inner_pid
from llm_recover.system.units import format_bytes

logger = logging.getLogger(__name__)

CUDA_TIMEOUT_SECONDS = 300


class InterruptedCaptureError(SnapshotError):
    """The shadow was needed."""


class CorruptWeightsError(SnapshotError):
    pass


class CaptureJob:
    def __init__(
        self,
        criu: Criu,
        engine: EngineHandle,
        baseline: Baseline,
        inputs: Inputs,
        gms: Gms,
        options: Options,
    ) -> None:
        assert engine.tree.sandbox is not None
        self._criu, self._engine, self._sandbox = criu, engine, engine.tree.sandbox
        self._baseline, self._gms, self._options = baseline, gms, options
        self._inputs = inputs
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
        began, baseline = time.monotonic(), self._baseline
        assert baseline.canary is not None
        draft = await asyncio.to_thread(choice.draft)
        try:
            images = await self._dump_and_resume(draft.path)
            weights = await self._save_weights(draft.path)
            manifest = Manifest(
                created=time.time(),
                facts=choice.wanted.facts,
                gpus=choice.wanted.gpus,
                plans=baseline.plans,
                canary=baseline.canary,
                images=images,
                weights=weights,
                inputs=self._inputs.pins,
                loaded=baseline.loaded or {},
            )
            await asyncio.to_thread(choice.publish, draft, manifest)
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
        imported = await self._engine.suspend()
        if imported is None:
            raise SnapshotError(f"{self._engine.id} failed")
        try:
            await self._sandbox.disconnect()
            pids = await asyncio.to_thread(self._engine.tree.members)
            await asyncio.to_thread(descriptors.reset_outside_connections, pids)
            await asyncio.to_thread(descriptors.require_dumpable, pids, gpus_released=False)
            cuda_pids = await cuda.checkpoint(pids, CUDA_TIMEOUT_SECONDS)
            try:
                return await self._dump(directory, pids, cuda_pids, imported)
            finally:
                await self._restore_cuda(cuda_pids)
        finally:
            await self._engine.resume()

    async def _dump(
        self, directory: Path, pids: list[int], cuda_pids: list[int], imported: set[str]
    ) -> Images:
        def watch(streamer: Child) -> None:
            self._streamer = streamer

        await asyncio.to_thread(descriptors.require_dumpable, pids, gpus_released=True)
        loaded = imported | await asyncio.to_thread(dependencies.mapped_files, pids)
        # The snapshot holds the first, and its pins say how to make the second again.
        covered = f"{SCRATCH.parent}/", f"{self._inputs.store}/{FOLDER_PREFIX}"
        shared = (path for path in loaded if not path.startswith(covered))
        files = await asyncio.to_thread(dependencies.stamps, shared)
        leader = self._engine.tree.pid
        stdin, stdout = (str(Path(f"/proc/{leader}/fd/{n}").readlink()) for n in (0, 1))
        inner_pids = [inner_pid(pid) for pid in cuda_pids]
        self._expected_bytes = sum(map(anonymous_bytes, pids))
        compress = self._options.snapshot_compression
        dump = asyncio.create_task(
            self._criu.dump(leader, self._sandbox.network, directory / "images", compress, watch)
        )
        waits = [dump, asyncio.create_task(self._interrupted.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
        if dump.cancelled():
            raise InterruptedCaptureError("the shadow was needed")
        return Images(dump.result(), stdin, stdout, inner_pids, files)

    async def _restore_cuda(self, pids: list[int]) -> None:
        try:
            if not self._engine.is_dead:
                await cuda.restore(pids, {}, CUDA_TIMEOUT_SECONDS)
        except DeviceError as error:
            self._engine.fail("exit", str(error))
            raise

    async def _save_weights(self, directory: Path) -> list[Weights]:
        """By the shadow, which has a CUDA context already. It can be promoted meanwhile."""
        engine, compress = self._engine, self._options.snapshot_compression
        async with deadline("saving the weights", self._options.start_timeout):
            saved = await engine.ask_ranks(
                "save_weights", directory=str(directory), compress=compress
            )
            checksums = await engine.ask_ranks("checksum")
        if checksums != (self._baseline.checksums or checksums):
            raise CorruptWeightsError("the weights no longer match their checksums")
        if len(self._gms.layouts) != len(saved):
            raise SnapshotError("GMS no longer holds the weights")
        archives = msgspec.convert(saved, list[Summary])
        return list(map(Weights, archives, self._gms.layouts, checksums))
