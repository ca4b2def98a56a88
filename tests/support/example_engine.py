"""The small engine of examples/, as `pip install` would leave it, and its servers."""

import sys
import tomllib

from harness.engines import Client
from harness.servers import ROOT, Replica, Server, environment, free_port

SOURCE = ROOT / "examples" / "small_engine"
MODEL = "seeded:4MiB"


def command(*flags, model=MODEL):
    return [sys.executable, "-m", "small_engine", model, *flags]


def small_environment(directory, **extra):
    """With the engine's entry point. It is not installed for good, where `doctor` would list it."""
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    info = directory / "site" / "small_engine-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)
    variables = environment(OMP_NUM_THREADS=1, HF_HUB_OFFLINE=1, **extra)
    variables["PYTHONPATH"] += f":{SOURCE}:{info.parent}"
    return variables


class SmallClient(Client):
    def request(self, prompt, tokens, **extra):
        return super().request(prompt, tokens, **{"model": None, **extra})


class SmallStock(SmallClient, Server):
    def __init__(self, directory, *flags, model=MODEL, **variables):
        port, env = free_port(), small_environment(directory, **variables)
        super().__init__(command("--port", port, *flags, model=model), directory, env, port)


class SmallProtected(SmallClient, Replica):
    def __init__(self, directory, *flags, model=MODEL, **variables):
        port, env = free_port(), small_environment(directory, **variables)
        words = command("--enable-recover", "--port", port, *flags, model=model)
        super().__init__(words, directory, env, port)

    def engines(self, state):
        """Fails at once instead of waiting for a shadow that cannot come."""
        if state == "parked" and (status := self.status()):
            assert not status.alerts, self.log[-8000:]
        return super().engines(state)
