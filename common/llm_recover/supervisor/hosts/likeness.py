"""Whether two hosts run the same software with the same command. Only digests of values travel."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import metadata

from msgspec import Struct

from llm_recover.contract.flags import values_by_flag
from llm_recover.contract.loaded import differing
from llm_recover.contract.plugin import EnginePlugin, Service
from llm_recover.errors import UsageError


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
    return {
        flag: hashlib.sha256(ascii(given).encode()).hexdigest()
        for flag, given in values_by_flag(words).items()
        if flag.partition(".")[0] not in left_out
    }
