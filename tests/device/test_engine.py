"""An installed engine's failover on a real GPU, with its default settings."""

import pytest

from harness.servers import ROOT, environment

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.usefixtures("gpu_name")]

FLAGS = {
    "vllm": (),
    "sglang": (
        *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
        *("--grammar-backend", "none"),
    ),
}


@pytest.mark.parametrize("name", FLAGS)
def test_the_shadow_answers_as_the_primary_did(name, tmp_path, record_property):
    if not (ROOT / f".venv-{name}" / "bin" / name).exists():
        pytest.skip(f"{name} is not installed; `make env-{name}` installs it")
    from harness.engines import ENGINES, Protected

    kind = ENGINES[name]
    with Protected(kind, tmp_path, *FLAGS[name], *kind.switch, env=environment()) as replica:
        replica.wait_for("parked")
        expected = replica.complete("The capital of France is", 4)["text"]
        for number in (1, 2):
            replica.wait_for("parked")
            replica.kill_primary()
            assert replica.complete("The capital of France is", 4)["text"] == expected
            recovery = replica.wait_for_recovery(number)
            assert recovery.path == "shadow"
            record_property("figure", f"{name}: {recovery}")
