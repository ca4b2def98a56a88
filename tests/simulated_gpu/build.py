"""Compiles the C sources against the headers of NVIDIA's wheels. No CUDA toolkit is needed."""

import fcntl
import hashlib
import importlib.util
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DRIVER_LIBRARY = "libcuda.so.1"
CONTROL_LIBRARY = "libcontrol.so"

_SOURCES = Path(__file__).resolve().parent / "native"
_CACHE = Path(__file__).resolve().parents[2] / "build" / "simulated-gpu"
_ALIASES = ["libcuda.so", "libnvidia-ml.so.1"]
_FLAGS = ["-std=gnu2x", "-D_GNU_SOURCE", "-fPIC", "-fno-strict-aliasing"]
_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
_REQUIRED_HEADERS = ["cuda.h", "cuda_runtime_api.h", "crt/host_defines.h", "nvml.h"]

# For each API: its headers, the pattern of its functions, and its "not supported" status.
_APIS = [
    (["cuda.h"], r"CUresult CUDAAPI (cu\w+)\(", 801),
    (["cuda_runtime_api.h"], r"cudaError_t CUDARTAPI (cuda\w+)\(", 801),
    (["nvml.h"], r"nvmlReturn_t DECLDIR (nvml\w+)\(", 3),
    (["cublas_api.h", "cublasLt.h"], r"cublasStatus_t\s+CUBLASWINAPI\s+(cublas\w+)\(", 15),
    (["../../nccl/include/nccl.h"], r"ncclResult_t\s+(nccl\w+)\(", 5),
]


def build() -> Path:
    """Returns the directory that holds the libraries, compiling them if the sources changed."""
    include = _find_headers()
    stubs = _generate_stubs(include)
    digest = hashlib.sha256(stubs.encode())
    for source in [Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    output = _CACHE / digest.hexdigest()[:16]

    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
                _compile(include, stubs, Path(scratch)).rename(output)
    return output


def _find_headers() -> Path:
    spec = importlib.util.find_spec("nvidia")
    for location in (spec and spec.submodule_search_locations) or []:
        include = Path(location) / "cu13" / "include"
        if all((include / header).exists() for header in _REQUIRED_HEADERS):
            return include
    raise RuntimeError(
        "The simulated GPU needs the headers in these packages: "
        "nvidia-cuda-runtime, nvidia-cuda-crt and nvidia-nvml-dev"
    )


def _generate_stubs(include: Path) -> str:
    """A weak definition of every function, so that none falls through to NVIDIA's libraries."""
    lines = ["int not_simulated(const char *function, int error);"]
    for headers, pattern, error in _APIS:
        # cuBLAS and NCCL are installed only where torch is.
        paths = [include / header for header in headers if (include / header).exists()]
        text = "".join(path.read_text(errors="replace") for path in paths)
        lines += [
            f"__attribute__((weak)) int {name}(void) {{ return not_simulated(__func__, {error}); }}"
            for name in sorted(set(re.findall(pattern, text)))
        ]
    return "\n".join(lines)


def _compile(include: Path, stubs: str, scratch: Path) -> Path:
    def gcc(*arguments: str | Path) -> None:
        subprocess.run(["gcc", *arguments], cwd=scratch, check=True)

    def compile_source(source: Path) -> str:
        # The dlopen wrapper relies on -O2 for its tail call; the many stubs build faster without.
        optimization = "-O2" if source.parent == _SOURCES else "-O0"
        gcc(*_FLAGS, *_WARNINGS, optimization, "-isystem", include, "-c", source)
        return f"{source.stem}.o"

    (scratch / "stubs.c").write_text(stubs)
    with ThreadPoolExecutor(max_workers=4) as pool:
        objects = list(pool.map(compile_source, [scratch / "stubs.c", *_SOURCES.glob("*.c")]))

    libraries = scratch / "lib"
    libraries.mkdir()
    link = ["-shared", "-Wl,-Bsymbolic", "-Wl,--no-undefined", "-pthread"]
    exports = [f"-Wl,-soname,{DRIVER_LIBRARY}", f"-Wl,--version-script,{_SOURCES / 'exports.map'}"]
    gcc(*link, *exports, *objects, "-ldl", "-o", libraries / DRIVER_LIBRARY)
    gcc(*link, "machine.o", "ledger.o", "identity.o", "-o", libraries / CONTROL_LIBRARY)
    for alias in _ALIASES:
        (libraries / alias).symlink_to(DRIVER_LIBRARY)
    return libraries
