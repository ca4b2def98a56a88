"""Makes engines start sooner in tests, where imports take most of the time. Not in benchmarks."""

import gc
import multiprocessing
import os

gc.set_threshold(200_000, 50, 100)

if "FORK_WORKERS" in os.environ:  # on a CPU, vLLM would import itself again in each process
    _get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: _get_context("fork")
