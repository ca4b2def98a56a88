"""Makes kernels compute: torch's CPU kernels stand in for them, on the simulated device's memory.

torch calls `install` as it is imported, through an entry point in tests/support.
"""

import os


def install():
    if "SIMULATED_GPU_COMPUTES" not in os.environ:
        return
    from . import aten

    aten.install()
