"""Makes a real engine fail, and checks the recovery."""

import os

from tests.engines.answers import assert_answers_like

# For the replica that many tests share. It leaves time for what an engine compiles at first use.
SHARED_HANG_TIMEOUT = 15


def fail_and_check(replica, stock, fail, cause="exit", path="shadow", questions=1):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    fail(replica.wait_for("serving"))
    assert_answers_like(replica, stock.answers[:questions])
    (recovery,) = replica.status().recoveries[earlier:]
    assert (recovery.cause, recovery.path) == (cause, path)
    return recovery.reason


def signal_worker(kind, signum):
    return lambda primary: os.kill(kind.workers(primary.pids)[0], signum)
