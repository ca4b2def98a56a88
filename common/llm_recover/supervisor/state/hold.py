"""The supervisor's hold on one set of weights in GMS."""

import os
from contextlib import closing
from pathlib import Path

from llm_recover.contract.plans import WeightsPlan
from llm_recover.gms import client
from llm_recover.gms.protocol import Want
from llm_recover.system.wire import close_all

# Another replica may be handing the same set to a new server.
_HANDOVER_WAIT_SECONDS = 60


class Hold:
    """A read lease, so that a set is not evicted, and its descriptors, so that it outlives GMS."""

    def __init__(self, plan: WeightsPlan) -> None:
        self.plan = plan
        self.path = Path(plan.gms_socket)
        self._descriptors: dict[int, int] = {}
        self._keep(client.Lease(self.path, plan.key, Want.READ, 0))

    def hand_to_new_server(self) -> None:
        old = self.lease
        plan = self.plan
        lease = client.Lease(self.path, plan.key, Want.EITHER, _HANDOVER_WAIT_SECONDS, plan.label)
        try:
            if lease.writable:
                for allocation, memory in self._descriptors.items():
                    _, duplicate = lease.allocate(old.sizes[allocation], allocation, memory)
                    os.close(duplicate)
                lease.commit(old.manifest)
        except BaseException:
            lease.close()
            raise
        self._keep(lease)
        old.close()

    def close(self) -> None:
        self.lease.close()
        close_all(list(self._descriptors.values()))

    def _keep(self, lease: client.Lease) -> None:
        descriptors = {}
        try:
            with closing(lease.descriptors()) as exported:
                for allocation, descriptor in exported:
                    descriptors[allocation] = os.dup(descriptor)
        except BaseException:
            lease.close()
            close_all(list(descriptors.values()))
            raise
        close_all(list(self._descriptors.values()))
        self.lease = lease
        self._descriptors = descriptors
