"""Whether the policy takes a failure for the engine's own, which a request may have caused."""

import signal

import pytest

from llm_recover.policy import device_faults, events
from llm_recover.policy.poison.origin import Origin
from llm_recover.policy.symptoms import Symptoms
from tests.policy.test_rules import GPU, Told, verification

KILLED = Symptoms(exit_status=-signal.SIGKILL)


def xid(number):
    return events.DeviceFaulted(device_faults.from_xid(GPU, number))


@pytest.fixture
def tell():
    tell = Told(shadows=1)
    tell(events.Ready("e1"), events.Ready("e2"))
    return tell


def origin_after(tell, *told):
    tell(*told, *verification("e2"), events.Promoted("e2"), *verification("e2"))
    return tell.last_failure.origin


@pytest.mark.parametrize(
    ("cause", "symptoms", "origin"),
    [
        ("exit", Symptoms(exception="KeyError"), Origin.OWN),
        ("exit", Symptoms(exit_status=1), Origin.OWN),
        ("exit", Symptoms(exit_status=0), Origin.OWN),
        ("exit", Symptoms(exit_status=-signal.SIGSEGV), Origin.OWN),
        ("exit", Symptoms(exit_status=-signal.SIGABRT), Origin.OWN),
        ("exit", Symptoms(exit_status=-signal.SIGKILL, is_out_of_memory=True), Origin.OWN),
        ("hang", Symptoms(), Origin.OWN),
        ("exit", KILLED, Origin.OUTSIDE),
        ("exit", Symptoms(exit_status=-signal.SIGTERM), Origin.OUTSIDE),
        ("exit", Symptoms("ConnectionError", exit_status=-signal.SIGKILL), Origin.OUTSIDE),
        ("hang", Symptoms(was_stopped=True), Origin.OUTSIDE),
        ("planned", Symptoms(), Origin.OUTSIDE),
        ("exit", Symptoms(), Origin.UNKNOWN),
    ],
)
def test_by_how_the_engine_ended(tell, cause, symptoms, origin):
    assert origin_after(tell, events.Failed("e1", "it died", cause, symptoms=symptoms)) is origin


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("number", "origin"),
    [
        (13, Origin.OWN),
        (31, Origin.OWN),
        (43, Origin.OWN),
        (45, Origin.OUTSIDE),
        (94, Origin.OUTSIDE),
        (999, Origin.HARDWARE),
    ],
)
def test_by_what_the_gpu_reports(tell, number, origin, is_late):
    told = [xid(number), events.Failed("e1", "it died", symptoms=KILLED)]
    assert origin_after(tell, *(told[::-1] if is_late else told)) is origin


def test_an_old_xid_explains_nothing(tell):
    tell(xid(13), events.TimerExpired(events.Timer.CALM))
    assert origin_after(tell, events.Failed("e1", "it died", symptoms=KILLED)) is Origin.OUTSIDE


def test_an_exception_over_corrupt_memory_is_the_hardwares(tell):
    tell(events.Failed("e1", "it died", symptoms=Symptoms(exception="RuntimeError")), xid(48))
    tell(events.Gone("e1"), events.Gone("e2"), events.Ready("e3"), events.Promoted("e3"))
    assert tell.last_failure.origin is Origin.HARDWARE
