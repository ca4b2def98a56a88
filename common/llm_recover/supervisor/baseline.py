"""What the first engine, or the snapshot of an earlier one, has settled for all the others."""

from dataclasses import dataclass, field

from llm_recover.engine.canary import Canary
from llm_recover.engine.control import RankPlan, WeightsPlan


@dataclass
class Baseline:
    plans: list[RankPlan] = field(default_factory=list)
    canary: Canary | None = None
    checksums: list[str] = field(default_factory=list)  # by rank; empty until they are recorded
    model_files: dict[str, str] = field(default_factory=dict)  # as they were, for a snapshot
    failed_attaches: int = 0  # shadows in a row that never became ready
    run_loader: bool = False

    @property
    def weights(self) -> list[WeightsPlan]:
        return [plan.weights for plan in self.plans]

    @property
    def devices(self) -> list[str]:
        return sorted({plan.key.device for plan in self.weights})

    def note_attach(self, worked: bool) -> None:
        """After two failures in a row, shadows try the other way of attaching to the weights."""
        self.failed_attaches = 0 if worked else self.failed_attaches + 1
        if self.failed_attaches == 2:
            self.failed_attaches, self.run_loader = 0, not self.run_loader

    def clear(self) -> None:
        self.plans, self.canary, self.checksums, self.model_files = [], None, [], {}
