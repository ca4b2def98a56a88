"""Replicas that come and go around one gms-server."""

from contextlib import ExitStack

import pytest

from harness.checkpoints import write_llama
from harness.engines import ENGINES, Protected, cpu_environment
from harness.servers import GmsServer
from tests.engines.answers import answers, assert_answers_like

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_replicas_of_both_engines_share_a_gms_but_never_stale_weights(gms, tmp_path):
    model = tmp_path / "model"

    def start(stack, name):
        replicas = []
        for kind in ENGINES.values():
            directory = tmp_path / f"{name}-{kind.name}"
            flags = *kind.cpu_flags, "--recover-shadows", "0", "--recover-gms-socket", gms.socket
            replica = Protected(
                kind,
                directory,
                *flags,
                model=model,
                env=cpu_environment(**kind.forking),
                via=kind.supervisor,
            )
            replicas.append(stack.enter_context(replica))
        return replicas

    def sources(replicas):
        return {replica.wait_for("serving").started_from for replica in replicas}

    write_llama(model, seed=1)
    with ExitStack() as stack:
        first = start(stack, "first")
        assert sources(first) == {"cold"}
        old_answers = [answers(replica) for replica in first]
        first[0].stop()  # so one engine's replica restarts, and the other's gets a companion
        second = start(stack, "second")
        assert sources(second) == {"gms"}
        for replica, expected in zip(second, old_answers, strict=True):
            assert_answers_like(replica, expected)
        assert sorted(held.label.split()[0] for held in gms.sets()) == sorted(ENGINES)

    write_llama(model, seed=2)  # the same names, sizes and headers
    with ExitStack() as stack:
        changed = start(stack, "changed")
        assert sources(changed) == {"cold"}
        new_answers = [answers(replica) for replica in changed]
        assert all(new != old for new, old in zip(new_answers, old_answers, strict=True))

        held = {info.key: info.size for info in gms.sets() if info.readers}
        gms.stop()
        successor = stack.enter_context(GmsServer(gms.directory))
        successor.wait_until(lambda: {i.key: i.size for i in successor.sets() if i.readers} == held)
        assert len(held) == 2
