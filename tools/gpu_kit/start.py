"""The kit's `__main__.py`. It needs only the standard library.

It makes a temporary virtual environment, so that every process that a check starts finds the same
packages: first the project, then the machine's own, and last the kit's for what the machine lacks.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parent
_PYTHON = (3, 12)  # for which the kit's libraries are compiled


def make_environment(directory: Path) -> Path:
    venv.create(directory, symlinks=True)
    libraries = directory / "libraries"
    with zipfile.ZipFile(KIT / "libraries.zip") as archive:
        archive.extractall(libraries)
    machine = [Path(entry).resolve() for entry in sys.path if entry]
    paths = [KIT / "project", *(path for path in machine if path != KIT), libraries]
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    (site / "kit.pth").write_text("".join(f"{path}\n" for path in paths))
    return directory / "bin" / "python"


def variables_for(directory: Path) -> dict[str, str]:
    """With a place for bytecode, or each of some twenty processes would compile torch again."""
    variables = dict(os.environ)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None or importlib.util.find_spec("transformers") is None:
        sys.exit(f"{sys.executable} must have torch and transformers")
    package = Path(torch.origin).parent
    if not (package / "__pycache__").exists() and not os.access(package, os.W_OK):
        variables.setdefault("PYTHONPYCACHEPREFIX", str(directory / "bytecode"))
    return variables


def main() -> int:
    if sys.version_info[:2] != _PYTHON:
        print("This is not Python 3.12, so the kit's own libraries may not load.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as directory:
        variables = variables_for(Path(directory))
        python = make_environment(Path(directory))
        command = [python, "-P", "-m", "gpu_kit", KIT, *sys.argv[1:]]
        runner = subprocess.Popen(list(map(str, command)), env=variables)
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, lambda *_: runner.terminate())
        return runner.wait()


if __name__ == "__main__":
    sys.exit(main())
