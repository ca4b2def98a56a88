"""Which of an engine's exceptions a wrongly rebuilt model could cause."""

import re

from llm_recover.errors import RebuildError

# What code raises when it misses something that the ordinary loader would have left on the model.
# A lack of memory, a dead peer and a fault of GMS or of the device raise none of these.
_MISSING_STATE = (AssertionError, AttributeError, LookupError, NotImplementedError, TypeError)
# How torch speaks of a tensor that never got its data.
_META_TENSOR = re.compile(
    r"\bmeta (tensor|device)|\bdevice\W+(type\W+)?meta\b|\bmeta and | and meta!", re.I
)


def fits_rebuild(error: BaseException) -> bool:
    if isinstance(error, (RebuildError, *_MISSING_STATE)):
        return True
    return isinstance(error, RuntimeError | ValueError) and bool(_META_TENSOR.search(str(error)))
