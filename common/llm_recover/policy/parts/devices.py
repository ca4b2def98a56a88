"""Which devices are the replica's, and so which faults concern it."""

from llm_recover.policy.device_faults import Fault, Verdict

# What these say of a GPU holds whether or not there are weights on it.
_LASTING = (Verdict.DEGRADED, Verdict.NEEDS_RESET)


class Devices:
    def __init__(self) -> None:
        self.names: list[str] = []  # as far as an engine has named them
        self._earlier_faults: dict[tuple[str, Verdict], Fault] = {}  # of any that may yet be named
        self._vacant: set[str] = set()  # ours, between the old weights and the new
        self._corrupt: set[str] = set()

    def use(self, device: str) -> list[Fault]:
        """Returns the faults that it has had before we knew it to be ours, the mildest first."""
        self._vacant.discard(device)
        if device in self.names:
            return []
        self.names.append(device)
        keys = sorted(key for key in self._earlier_faults if key[0] == device)
        return [self._earlier_faults.pop(key) for key in keys]

    def keep_for_later(self, fault: Fault) -> None:
        self._earlier_faults.setdefault((fault.device, fault.verdict), fault)

    def vacate(self) -> None:
        """The weights are given up, and late reports of the same error must not cost the next."""
        self._vacant = set(self.names)

    def is_harmless(self, fault: Fault) -> bool:
        return fault.device in self._vacant and fault.verdict not in _LASTING

    def mark_corrupt(self, *devices: str) -> None:
        self._corrupt.update(devices)

    def take_corrupt(self) -> list[str]:
        corrupt = sorted(self._corrupt)
        self._corrupt.clear()
        return corrupt
