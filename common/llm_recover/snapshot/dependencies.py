"""What a snapshot depends on, and how to tell that it has changed."""

import os
import platform
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from llm_recover.engine.control import RankPlan
from llm_recover.errors import UnusableSnapshotError
from llm_recover.gms.fingerprint import files_identity, fingerprint

# A clone keeps the environment that it was captured in. These are the variables that matter.
_VARIABLES = re.compile(
    r"(VLLM|SGLANG|SGL|PYTORCH|TORCH\w*|TRITON|FLASHINFER|CUDA|CUBLAS|NCCL|GLOO|OMP|MKL|HF"
    r"|TRANSFORMERS|TOKENIZERS|OTEL|SSL|LD)_\w+|PYTHON(PATH|HOME)|LLM_RECOVER_CPU|\w+_proxy",
    re.IGNORECASE,
)
# GPUs are compared by model. Kubernetes sets the others for a service named after an engine.
_IGNORED_VARIABLES = re.compile(r"CUDA_VISIBLE_DEVICES|\w+_(SERVICE_\w+|PORT|PORT_\d+_\w+)")
_CPU_FIELDS = ("model name", "flags", "CPU part", "Features")


def _digest(value: object) -> str:
    """Arguments and variables may be secrets, and `inspect` prints the manifest."""
    return fingerprint({"value": ascii(value)})[:16]


def _named_paths(words: Sequence[str]) -> dict[str, Path]:
    values = {word: word.rpartition("=")[2] for word in words}
    # Not Path.exists, which raises for a long JSON argument.
    return {w: Path(v).absolute() for w, v in values.items() if os.path.exists(v)}  # noqa: PTH110


def key_of(program: str, engine_arguments: Sequence[str]) -> str:
    """Equal for commands that start the same engine."""
    installation = Path(shutil.which(program) or program).absolute().parent
    paths = [str(path) for path in _named_paths(engine_arguments).values()]
    return _digest([str(installation), list(engine_arguments), paths])


def facts(environment: Mapping[str, str]) -> dict[str, str]:
    variables = {
        f"the variable {name}": _digest(value)
        for name, value in environment.items()
        if _VARIABLES.fullmatch(name) and not _IGNORED_VARIABLES.fullmatch(name)
    }
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    cpu = [line for line in first_cpu if line.startswith(_CPU_FIELDS)]
    return {"the CPU": _digest([platform.machine(), cpu]), **variables}


def difference(captured: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    names = sorted(name for name in {*captured, *now} if captured.get(name) != now.get(name))
    return f"{', '.join(names)} differed at its capture" if names else None


def _stamp(path: str) -> str:
    """What survives a copy of a container image to another host."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of modules is slow)
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"


def stamps(paths: Iterable[str]) -> dict[str, str]:
    return {path: _stamp(path) for path in sorted(set(paths))}


def require_unchanged(recorded: Mapping[str, str]) -> None:
    for path, stamp in recorded.items():
        if _stamp(path) != stamp:
            raise UnusableSnapshotError(f"{path} has changed since its capture")


def require_same_weights(plans: Sequence[RankPlan]) -> None:
    for plan in plans:
        if not plan.weights.files:
            raise UnusableSnapshotError("its load format does not tell whether the model changed")
        for path, identity in plan.weights.files.items():
            with suppress(OSError):
                if files_identity([Path(path)]) == identity:
                    continue
            raise UnusableSnapshotError(f"{path} has changed since its capture")


def model_files(engine_arguments: Sequence[str], plans: Sequence[RankPlan]) -> list[str]:
    """The files that the command names, those beside the weights, and the hub's revisions."""
    weights = {Path(path) for plan in plans for path in plan.weights.files}
    homes = {path.parent for path in weights}
    homes |= {home.parents[1] / "refs" for home in homes if home.parent.name == "snapshots"}
    named = set(_named_paths(engine_arguments).values())
    files = {file for home in homes | named if home.is_dir() for file in home.iterdir()} | named
    return [str(file) for file in files - weights if file.is_file() and file.suffix != ".log"]


def mapped_files(pids: Sequence[int]) -> set[str]:
    """CRIU maps these again by their paths."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text(errors="replace") for pid in pids)
    return set(re.findall(r"^\S+ ...p \S+ \S+ \S+ +(/.*)(?<! \(deleted\))$", maps, re.MULTILINE))
