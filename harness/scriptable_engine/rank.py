"""One rank's weights in GMS, which a test can damage."""

import asyncio
import ctypes
import hashlib
import random
from pathlib import Path

import msgspec

from llm_recover.archive.weights import save
from llm_recover.contract.control import WritesWeights
from llm_recover.contract.plans import WeightsPlan
from llm_recover.contract.roles import Place
from llm_recover.gms.client import Lease
from llm_recover.gms.fingerprint import files_identity
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.weights import WeightRegion

WEIGHT_BYTES = 4 << 20


class Rank:
    def __init__(self, engine, number, device, model):
        self.engine = engine
        self.number = number
        self.line = engine.line
        assignment = self.line.assignment
        is_attaching = assignment.is_shadow and not assignment.reload_weights
        is_other_model = (
            assignment.is_candidate and _files_of(model) != assignment.plans[number].weights.files
        )
        if is_attaching and not is_other_model:
            weights = assignment.plans[number].weights
            want = Want.READ
        else:
            weights = _plan_a_load(assignment, device, model)
            want = Want.EITHER
        lease = Lease(Path(weights.gms_socket), weights.key, want, 0)
        self.plan = msgspec.structs.replace(weights, read_from_disk=lease.writable)
        self.region = WeightRegion(open_backend(device), lease)
        if lease.writable:
            self.line.send(WritesWeights(weights.key))
            self._write(seed=int(is_other_model))
        self.line.before_suspend.append(self.region.detach)
        self.line.after_resume.append(self.reattach)
        self.line.hold_rank(Place(tp=number), self)

    def checksum(self):
        return hashlib.sha256(self.read()).hexdigest()

    def save(self, path, compress):
        asyncio.run(self.engine.while_scripted("slow-save"))
        return save(self.region, path, compress)

    def reattach(self):
        self.plan = self.line.assignment.plans[self.number].weights
        self.region.attach(Lease(Path(self.plan.gms_socket), self.plan.key, Want.READ, 0))

    def read(self, size=WEIGHT_BYTES):
        (slab,) = self.region.slabs.values()
        buffer = ctypes.create_string_buffer(size)
        self.region.backend.copy(ctypes.addressof(buffer), slab.address, size)
        self.region.backend.synchronize()
        return buffer.raw

    def _write(self, seed):
        self.region.free(self.region.allocate(1))  # as in a real load, the ids have a gap
        weights = random.Random(seed).randbytes(WEIGHT_BYTES)
        source = ctypes.cast(ctypes.c_char_p(weights), ctypes.c_void_p).value
        slab = self.region.allocate(WEIGHT_BYTES)
        self.region.backend.copy(slab.address, source, WEIGHT_BYTES)
        self.region.commit(b"a manifest")


def _files_of(model):
    return {str(model): files_identity([model])} if model.exists() else {}


def _plan_a_load(assignment, device, model):
    name = f"load-by-{assignment.engine}"
    key = SetKey(device, name)
    gms = assignment.gms_sockets[0]
    return WeightsPlan(name, gms, key, True, "scripted", _files_of(model), assignment.host)
