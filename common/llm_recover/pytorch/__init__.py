"""The public library: keep a model's weights in GMS, and park a cache at fixed addresses."""

from llm_recover.errors import RecoverError
from llm_recover.gms.fingerprint import files_identity
from llm_recover.pytorch.parkable import ParkableBuffer
from llm_recover.pytorch.shared_weights import SharedWeights

__all__ = ["ParkableBuffer", "RecoverError", "SharedWeights", "files_identity"]
