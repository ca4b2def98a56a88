"""Describes the machine, and proves that its torch and transformers run on its GPU."""

import platform
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pynvml
import torch

from gpu_kit.programs.common import print_result
from small_engine.cache import plan_cache
from small_engine.models import recipe_for
from small_engine.settings import Parser, read_settings
from small_engine.step import Row, Step

_PACKAGES = (
    "torch",
    "transformers",
    "cuda-bindings",
    "nvidia-ml-py",
    "aiohttp",
    "msgspec",
    "psutil",
    "pytest",
    "starlette",
    "typer",
    "uvicorn",
    "uvloop",
)
_TOLERANCE = 1e-2


def describe() -> dict[str, object]:
    free, total = torch.cuda.mem_get_info()
    return {
        "gpu": torch.cuda.get_device_name(),
        "gpus": torch.cuda.device_count(),
        "compute_capability": "{}.{}".format(*torch.cuda.get_device_capability()),
        "gpu_bytes": total,
        "gpu_free_bytes": free,
        "driver": _driver(),
        "cuda": torch.version.cuda,
        "cpu": _cpu(),
        "cpu_cores": psutil.cpu_count(),
        "host_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: _package(name) for name in _PACKAGES},
    }


def _driver() -> str:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        return f"unknown: {error}"


def _cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _package(name: str) -> str:
    distribution = metadata.distribution(name)
    is_ours = Path(str(distribution.locate_file(""))).is_relative_to(sys.prefix)
    return f"{distribution.version}, from the {'kit' if is_ours else 'machine'}"


def _one_step(device: str) -> torch.Tensor:
    flags = ["seeded:4MiB", "--dtype=float32", f"--device={device}"]
    recipe = recipe_for(read_settings(Parser().parse_args(flags)))
    layout = plan_cache(recipe, None)
    cache = layout.view(torch.zeros(layout.nbytes, dtype=torch.uint8, device=device))
    tokens = recipe.tokenizer.encode("A first step")
    return Step(recipe.load(), cache)([Row.ending_at(len(tokens), tokens, slot=1)])


if __name__ == "__main__":
    print_result(describe())
    error = (_one_step("cuda") - _one_step("cpu")).abs().max().item()
    if not error < _TOLERANCE:  # so that NaN fails too
        sys.exit(f"without any recovery, the GPU's log-probabilities are {error} from the CPU's")
