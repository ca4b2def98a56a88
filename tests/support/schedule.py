"""Which tests share a worker, and in which order they run."""

import re

import pytest

_ONE_REPLICA = "tests/engines/one_replica/"
# These go first, in this order, so that no worker is left alone with one of them at the end.
_LONGEST = (
    "tests/engines/cuda/test_vllm_cuda.py",
    "tests/engines/test_snapshots_and_faults.py",
    "tests/engines/cuda/test_parallel_cuda.py",
    "tests/engines/test_reload.py",
    _ONE_REPLICA,
    "tests/matrix/test_at_the_loader.py",
    "tests/engines/",
    "tests/matrix/",
    "tests/snapshot/test_snapshots.py",
    "tests/snapshot/test_elsewhere.py",
    "tests/commands/test_drill.py",
    "tests/example/",
    "tests/hosts/",
    "tests/supervisor/",
    "tests/gateway/",
)


def group_of(test_id):
    """The tests of one group share their engines, and so run in a row on one worker."""
    if test_id.startswith(_ONE_REPLICA):
        return _ONE_REPLICA + re.search(r"\[(\w+)", test_id)[1]  # the engine is the first parameter
    return test_id.partition("::")[0]


def _position(item):
    group = group_of(item.nodeid)
    for rank, prefix in enumerate(_LONGEST):
        if group.startswith(prefix):
            return rank, group
    return len(_LONGEST), group


def pytest_itemcollected(item):
    for mark in list(item.iter_markers("long_on")):
        if item.callspec.params["kind"] in mark.args:
            item.add_marker(pytest.mark.long)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_position)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByGroup(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return group_of(nodeid)

    config.option.loadscopereorder = False  # which would sort by the number of tests
    return ByGroup(config, log)
