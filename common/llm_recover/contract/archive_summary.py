"""What a rank reports of the archive in which it has saved its weights."""

from msgspec import Struct


class Summary(Struct, frozen=True):
    """What a manifest records of any archive. The index in turn has the data's checksums."""

    index_checksum: str
    size: int
    stored_size: int
