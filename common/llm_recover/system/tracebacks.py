"""Tracebacks that are safe to log: a message may quote a request, but types and frames cannot."""

import os
import re
import traceback

_FRAME = re.compile(r'File "(?P<file>/[^"]+)", line \d+,? in [\w<>]+$')
_TYPE = re.compile(r"(?P<type>(\w+\.)*[A-Z]\w*(Error|Exception))(: |$)")


def without_message(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{type(error).__name__}\n{frames}"


def only_frames(output: str) -> str:
    """Of an engine's output, what its tracebacks say about its code."""
    kept = []
    follows_frame = False
    for line in output.splitlines():
        # A request could imitate a frame, so the file must exist.
        if (frame := _FRAME.search(line)) and os.path.isfile(frame["file"]):  # noqa: PTH113
            kept.append(f"  {frame[0]}")
            follows_frame = True
        elif follows_frame and (raised := _TYPE.match(line)):
            kept.append(raised["type"])
            follows_frame = False
    return "".join(f"{line}\n" for line in kept)
