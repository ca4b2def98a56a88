import os
import pickle
from types import SimpleNamespace

import pytest
from filelock import FileLock

from harness import engines
from harness.checkpoints import write_adapter
from harness.engines import ENGINES, Stock, cpu_environment
from tests.engines.answers import answers


@pytest.fixture(scope="session", params=ENGINES)
def kind(request):
    return ENGINES[request.param]


@pytest.fixture(scope="session")
def stock(kind, tmp_path_factory):
    """What the engine does with the plugin installed and not asked for. Workers share it."""
    base = tmp_path_factory.getbasetemp()
    kept = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"stock-{kind.name}"
    with FileLock(kept.with_suffix(".lock")):
        if not kept.exists():
            kept.write_bytes(pickle.dumps(observe_stock(kind, tmp_path_factory.mktemp("stock"))))
    return pickle.loads(kept.read_bytes())


def observe_stock(kind, directory):
    adapter = write_adapter(directory / "adapter")
    env = cpu_environment(**kind.forking)
    flags = *kind.cpu_flags, *kind.lora_flags, *kind.abort_flags
    with Stock(kind, directory, *flags, env=env) as server:
        server.wait_until_up().change_adapter(kind, "load", "pirate", adapter)
        return SimpleNamespace(
            answers=answers(server),
            adapter=adapter,
            adapted_answers=answers(server, 2, model=kind.lora_model.format("pirate")),
            routes=set(server.http.get("/openapi.json").json()["paths"]),
            commands=[" ".join(process.cmdline()) for process in server.processes()],
            regions=[r for process in server.processes() for r in engines.regions(process.pid)],
        )
