"""Virtual memory on a GPU or on the host, behind one interface. Nothing here imports torch.

- `backend` has the interface, `Backend`. `open_backend` gives the one of `host` or of `cuda`.
- `weights` has `WeightRegion`, which maps a GMS allocation set.
- `kv` has `KvRegion`, whose pages come and go while its addresses stay.
"""

from llm_recover.memory.backend import Backend
from llm_recover.memory.host import HOST, HostBackend

__all__ = ["HOST", "Backend", "open_backend"]


def open_backend(device: str) -> Backend:
    """The backend for `"host"` or for a GPU's UUID."""
    if device == HOST:
        return HostBackend()
    # Imported late: a machine without a GPU need not have the CUDA bindings.
    from llm_recover.memory.cuda import CudaBackend

    return CudaBackend(device)
