"""Whether the weights are in doubt, and which engine is to verify them.

Only a verification that begins after a piece of evidence answers it.
"""

from llm_recover.policy.actions import Verify
from llm_recover.policy.roster import Phase, Roster

_IDLE_FIRST = (Phase.REJECTED, Phase.PARKED, Phase.PROMOTED, Phase.SERVING)


class Doubt:
    def __init__(self) -> None:
        self.verifier: str | None = None
        self._has_unanswered_evidence = False

    @property
    def reason(self) -> str | None:
        """None if the weights are trusted."""
        if self.verifier:
            return f"{self.verifier} is verifying the weights"
        if self._has_unanswered_evidence:
            return "the weights are in doubt, and no engine is able to verify them yet"
        return None

    def add_evidence(self) -> None:
        self._has_unanswered_evidence = True

    def weights_replaced(self) -> None:
        self._has_unanswered_evidence = False

    def next_verification(self, roster: Roster) -> Verify | None:
        if self.verifier or not self._has_unanswered_evidence:
            return None
        able = roster.in_phase(*_IDLE_FIRST)
        if not able:
            return None
        self.verifier = able[0]
        return Verify(self.verifier)

    def verification_began(self, engine: str) -> None:
        if engine == self.verifier:
            self._has_unanswered_evidence = False

    def verification_ended(self) -> None:
        self.verifier = None

    def engine_killed(self, engine: str) -> None:
        if engine == self.verifier:
            self.verifier = None
            self._has_unanswered_evidence = True
