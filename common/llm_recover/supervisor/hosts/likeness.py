"""Whether two hosts run the same software with the same command. Only digests of values travel."""

import hashlib
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import metadata

from msgspec import Struct

from llm_recover.contract.loaded import differing
from llm_recover.contract.plugin import EnginePlugin, Service
from llm_recover.errors import UsageError

_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)
_BEFORE_ANY_FLAG = "the model"


class Likeness(Struct, frozen=True):
    software: list[str]  # each with its version
    flags: dict[str, str]

    def difference_from(self, leaders: "Likeness") -> str | None:
        if self.software != leaders.software:
            theirs = " with ".join(leaders.software)
            return f"it runs {' with '.join(self.software)}, and the leader {theirs}"
        if flags := differing(leaders.flags, self.flags):
            return f"its command differs from the leader's in {', '.join(flags)}"
        return None


def likeness_of(plugin: EnginePlugin, service: Service) -> Likeness:
    assert service.hosts is not None
    software = [f"llm-recover {metadata.version('llm-recover')}"]
    with suppress(UsageError):  # the command's engine is then another environment's
        software += filter(None, [plugin.check_installation()])
    return Likeness(software, digests_of_flags(service.engine_arguments, service.hosts.own_flags))


def digests_of_flags(words: Sequence[str], left_out: Collection[str]) -> dict[str, str]:
    """Their order does not count, nor whether a value follows a space or an equals sign."""
    values: dict[str, list[str]] = {}
    flag = _BEFORE_ANY_FLAG
    for word in words:
        if match := _FLAG.fullmatch(word):
            flag = match[1]
            values[flag] = [] if match[2] is None else [match[2]]  # the last one counts
        else:
            values.setdefault(flag, []).append(word)
    return {
        flag: hashlib.sha256(ascii(given).encode()).hexdigest()
        for flag, given in values.items()
        if flag.partition(".")[0] not in left_out
    }
