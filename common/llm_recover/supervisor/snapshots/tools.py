"""What both a capture and a restore work with."""

from dataclasses import dataclass
from pathlib import Path

from llm_recover.options import Options
from llm_recover.snapshot.process.criu import Criu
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
