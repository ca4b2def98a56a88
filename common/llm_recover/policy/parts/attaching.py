"""How shadows attach to the weights.

They rebuild the model, which reads no file. The ordinary loader costs a full load and host memory
for all the weights, so it is tried only after failures that a wrong rebuild can explain. What it
costs can explain any failure of its own.
"""

_FAILURES_TO_SWITCH = 2


class Attaching:
    def __init__(self) -> None:
        self.run_loader = False
        self._failures = 0  # that count against the present way, since it last worked

    def worked(self) -> None:
        self._failures = 0

    def failed(self, by_rebuild: bool) -> None:
        if by_rebuild or self.run_loader:
            self._failures += 1
        if self._failures == _FAILURES_TO_SWITCH:
            self.run_loader = not self.run_loader
            self._failures = 0
