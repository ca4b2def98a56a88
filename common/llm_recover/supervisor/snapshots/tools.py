"""What both a capture and a restore work with."""

from dataclasses import dataclass
from pathlib import Path

from llm_recover.options import Options
from llm_recover.snapshot.process import job
from llm_recover.snapshot.process.criu import Criu
from llm_recover.snapshot.process.sandbox import SCRATCH
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.state.gms import Gms
from llm_recover.supervisor.state.inputs import Inputs

CUDA_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class SnapshotTools:
    criu: Criu
    inputs: Inputs
    options: Options
    gms: Gms
    control_socket: Path
    needs_job: bool = False

    def job_file(self, tree: ProcessTree) -> Path | None:
        return tree.outside_path(SCRATCH / job.FILE_NAME) if self.needs_job else None
