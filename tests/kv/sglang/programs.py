"""Runs one of this package's programs, which need SGLang's environment."""

from harness.engines import cpu_environment
from harness.servers import ROOT, run


def run_program(name, *arguments, **options):
    python = ROOT / ".venv-sglang" / "bin" / "python"
    command = python, "-m", f"tests.kv.sglang.{name}", *arguments
    return run(*command, env=cpu_environment(), cwd=ROOT, **options)
