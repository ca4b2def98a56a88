"""What the first engine, or the snapshot of an earlier one, has settled for all the others."""

from dataclasses import dataclass, field

from llm_recover.contract.canary import Canary
from llm_recover.contract.plans import RankPlan, WeightsPlan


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

    @property
    def devices(self) -> list[str]:
        return sorted({plan.key.device for plan in self.weights})

    def clear(self) -> None:
        self.plans, self.canary, self.checksums, self.loaded = [], None, [], None
        self.loader_reason = None
