"""What the first engine, or the snapshot of an earlier one, has settled for all the others."""

import logging
from dataclasses import dataclass, field

from llm_recover.contract import loaded
from llm_recover.contract.canary import Canary
from llm_recover.contract.control import Ready
from llm_recover.contract.plans import RankPlan, WeightsPlan

logger = logging.getLogger(__name__)


@dataclass
class Baseline:
    plans: list[RankPlan] = field(default_factory=list)
    canary: Canary | None = None
    checksums: list[str] = field(default_factory=list)  # by rank; empty until they are recorded
    loaded: dict[str, str] | None = None  # digests of the tokenizer, the template and so on
    loader_reason: str | None = None  # why its shadows cannot rebuild the model, if so

    @property
    def weights(self) -> list[WeightsPlan]:
        return [plan.weights for plan in self.plans]

    def weights_on(self, host: str) -> list[WeightsPlan]:
        return [plan for plan in self.weights if plan.host == host]

    @property
    def devices(self) -> list[str]:
        return sorted({plan.key.device for plan in self.weights})

    def difference_in_inputs(self, ready: Ready) -> str | None:
        if self.loaded is None:
            return None
        differing = loaded.differing(self.loaded, ready.loaded)
        return f"it differs from the first in its {', '.join(differing)}" if differing else None

    def canary_mismatch(self, ready: Ready) -> str | None:
        """The first engine is compared with itself, which finds values that are not finite."""
        mismatch = ready.canary.mismatch(self.canary or ready.canary)
        return f"it failed the canary: {mismatch}" if mismatch else None

    def settle(self, ready: Ready) -> None:
        """Only the first engine's report has any effect."""
        if self.loaded is None:
            self.loaded = ready.loaded
        if self.canary is None:
            self.canary = ready.canary
            logger.info("later engines must match its canary within %.3g", ready.canary.tolerance)

    def adopt_weights(self, plans: list[RankPlan]) -> None:
        self.plans = plans
        self.checksums = []

    def become(self, other: "Baseline") -> None:
        """That of a reload."""
        if [plan.key for plan in other.weights] != [plan.key for plan in self.weights]:
            self.checksums = []
        self.plans = other.plans
        self.canary = other.canary
        self.loaded = other.loaded

    def clear(self) -> None:
        self.plans = []
        self.canary = None
        self.checksums = []
        self.loaded = None
        self.loader_reason = None
