import pytest

from harness.engines import SGLANG, Protected, cpu_environment
from harness.snapshots import snapshot_variables
from tests.engines import stream_cases
from tests.engines.answers import answers
from tests.engines.faults import SHARED_HANG_TIMEOUT
from tests.support import streams


@pytest.fixture(scope="package")
def start(kind, criu, tmp_path_factory):
    """Starts replicas that have the same snapshot."""
    snapshots = snapshot_variables(tmp_path_factory.mktemp("snapshots"))
    env = cpu_environment(**snapshots, **kind.forking, VLLM_ENABLE_RESPONSES_API_STORE=1)
    if kind is SGLANG:  # or its first grammar runs a C++ compiler for longer than the hang timeout
        env["TORCHDYNAMO_DISABLE"] = "1"
    flags = *kind.cpu_flags, *kind.fault_flags, *kind.abort_flags, *stream_cases.FLAGS[kind.name]
    flags += "--recover-hang-timeout", SHARED_HANG_TIMEOUT

    def start(*more, via=()):
        return Protected(kind, tmp_path_factory.mktemp("replica"), *flags, *more, env=env, via=via)

    return start


@pytest.fixture(scope="package")
def replica(kind, start):
    """Its shadows come in seconds, so a test may kill its engines."""
    with start(via=kind.supervisor) as server:
        server.wait_for_snapshot()
        server.first_engine = server.wait_for("serving")
        server.first_answers = answers(server)
        yield server


@pytest.fixture
def engine(replica):
    with streams.serving_engine(replica) as client:
        yield client
