"""Makes engines start sooner in tests, where imports take most of the time. Not in benchmarks."""

import gc
import multiprocessing
import os
import sys

gc.set_threshold(200_000, 50, 100)


def _load_sglang_plugins_anew():
    """As a spawned process does. Its command line and title tell them that it is not its parent."""
    if plugins := sys.modules.get("sglang.srt.plugins"):
        plugins._plugins_loaded = False
        sys.orig_argv = [sys.executable]
        if titles := sys.modules.get("setproctitle"):
            titles.setproctitle("python")


if "FORK_WORKERS" in os.environ:  # on a CPU, an engine would import itself again in each process
    _get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: _get_context("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    os.register_at_fork(after_in_child=_load_sglang_plugins_anew)
