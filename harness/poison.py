"""A prompt on which a real engine with `harness.faults` raises in its worker."""

_MARK = [4242, 4243, 4242, 4244]


def poisoned(number=0):
    """Each number gives another request."""
    return [1000 + number, *_MARK]


def raise_if_poisoned(tokens):
    if any(tokens[start : start + len(_MARK)] == _MARK for start in range(len(tokens))):
        raise OverflowError("a poisoned prompt")
