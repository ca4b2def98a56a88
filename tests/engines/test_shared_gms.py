"""Replicas that come and go around one gms-server."""

import pytest

from tests.engines.answers import answers, assert_answers_like
from tests.support.checkpoints import write_llama
from tests.support.engines import Protected
from tests.support.servers import BIN, GmsServer

pytestmark = pytest.mark.engine


def test_a_replica_attaches_unless_the_checkpoint_has_changed_or_gms_was_lost(kind, gms, tmp_path):
    model = tmp_path / "model"

    def start(name):
        via = [BIN / "llm-recover", "serve", "--shadows", "0", "--gms-socket", gms.socket, "--"]
        return Protected(kind, tmp_path / name, *kind.cpu_flags, model=model, via=via)

    write_llama(model, seed=1)
    with start("first") as first:
        assert first.wait_for("serving").started_from == "cold"
        old_answers = answers(first)
    with start("again") as again:
        assert again.wait_for("serving").started_from == "gms"
        assert_answers_like(again, old_answers)
    assert len(gms.sets()) == 1

    write_llama(model, seed=2)  # the same names, sizes and headers
    with start("changed") as changed:
        assert changed.wait_for("serving").started_from == "cold"
        new_answers = answers(changed)
        assert new_answers != old_answers

        gms.stop()
        with GmsServer(gms.directory):
            changed.kill_primary()
            assert_answers_like(changed, new_answers)
            assert changed.wait_for_recovery().path == "cold"
