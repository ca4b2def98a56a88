"""The public library: keep a model's weights in GMS, and park a cache at fixed addresses.

The four names below are the public API. Inside llm-recover, ranks and plugins also use
`writer.ModelWriter`, which publishes models, and `reader.ModelReader`, which attaches them. The
two agree through `manifest`. `graph` handles a model's Python objects, and `device` its memory.
"""

from llm_recover.errors import RecoverError
from llm_recover.gms.fingerprint import files_identity
from llm_recover.pytorch.parkable import ParkableBuffer
from llm_recover.pytorch.shared_weights import SharedWeights

__all__ = ["ParkableBuffer", "RecoverError", "SharedWeights", "files_identity"]
