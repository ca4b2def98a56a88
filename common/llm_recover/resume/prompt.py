"""What a generation began with. Another engine may render the same request differently."""

from array import array
from collections.abc import Iterable

from msgspec import Struct


class Prompt(Struct, array_like=True):
    packed_tokens: bytes
    adapter: str | None = None  # the LoRA adapter, by a name that changes with its weights
    media: list[str] = []  # a digest of each image or other medium
    media_offsets: list[int] = []  # where their tokens begin

    @property
    def tokens(self) -> list[int]:
        return array("i", self.packed_tokens).tolist()

    def obstacle(self, now: "Prompt") -> str | None:
        """Why the generation cannot go on from these tokens, with the request as it is `now`."""
        if self.adapter != now.adapter:
            return "its LoRA adapter has been replaced"
        if self.media != now.media:
            return "an image or other medium in its prompt has changed"
        return None


def pack(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()
