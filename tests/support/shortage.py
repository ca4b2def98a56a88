"""Takes all file descriptors from a running supervisor."""

import resource
from contextlib import contextmanager

SHORTAGE = "out of file descriptors"


@contextmanager
def without_descriptors(replica):
    limits = resource.prlimit(replica.pid, resource.RLIMIT_NOFILE)
    shortages = replica.log.count(SHORTAGE)
    resource.prlimit(replica.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        replica.wait_until(lambda: replica.log.count(SHORTAGE) > shortages)
        yield
    finally:
        resource.prlimit(replica.pid, resource.RLIMIT_NOFILE, limits)
