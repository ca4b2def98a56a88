"""An exception's message may quote a request. Its type and its frames cannot."""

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
    for line in output.splitlines():
        if (frame := _FRAME.search(line)) and os.path.isfile(frame["file"]):  # noqa: PTH113
            kept.append(f"  {frame[0]}")
        elif kept and kept[-1].startswith(" ") and (raised := _TYPE.match(line)):
            kept.append(raised["type"])
    return "".join(f"{line}\n" for line in kept)
