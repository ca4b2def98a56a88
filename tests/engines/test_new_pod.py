"""A real engine's snapshot starts a replica in another container."""

import pytest

from harness.engines import SGLANG, Protected, cpu_environment, model_path
from harness.pods import Pod
from harness.snapshots import snapshot_variables
from tests.engines.answers import assert_answers_like

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_ten_new_pods_answer_as_stock_does_from_one_snapshot(kind, criu, stock, tmp_path):
    store = tmp_path / "snapshots"
    for number in range(11):
        pod = Pod.create(tmp_path, number, model_path())
        env = cpu_environment(**snapshot_variables(store)) | pod.env
        flags = *kind.cpu_flags, *kind.switch, "--recover-shadows", "0"
        options = {"model": pod.model, "env": env, "via": pod.via}
        with Protected(kind, pod.directory / "replica", *flags, **options) as replica:
            source = replica.wait_for("serving").started_from
            assert source == ("snapshot" if number else "cold"), replica.log[-8000:]
            snapshot = replica.wait_for_snapshot()
            if number in (1, 10):
                assert_answers_like(replica, stock.answers)
                route = "/model_info" if kind is SGLANG else "/v1/models"
                assert f'"{pod.model}"' in replica.http.get(route).text
            if number == 10:
                replica.kill_primary()
                assert replica.wait_for_recovery().path == "snapshot"
                assert_answers_like(replica, stock.answers)
        pod.remove()
    assert list(store.iterdir()) == [snapshot]
