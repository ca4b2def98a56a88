"""How far the engine of a reload may stand in for the old one, given what has changed."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Changes:
    """Flags and variables are given by name, each under its kind in `contract.flags.FlagKinds`."""

    of_model: Sequence[str] = ()  # also the checkpoint and its configuration
    of_text: Sequence[str] = ()  # also a small file, such as a template
    unknown: Sequence[str] = ()
    context: str | None = None  # its flag, if it has changed
    has_longer_context: bool = False
    # Whether it has attached to the same set in GMS. A set's key covers the engine's release, and
    # the context unless the model is known to be blind to that.
    has_same_weights: bool = True
    has_same_kv_size: bool = True

    @property
    def is_same_model(self) -> bool:
        """Then it must reproduce the canary. A context can change the encoding of positions."""
        return not self.of_model and (self.has_same_weights or not self.context)

    @property
    def why_no_kv(self) -> str | None:
        if changed := [*self.of_model, *self.unknown]:
            return f"a reload changed {changed[0]}"
        if not self.has_same_weights:
            return "a reload changed the engine, or how it prepares the model"
        return None if self.has_same_kv_size else "a reload changed the cache's size"

    @property
    def why_requests_stay(self) -> str | None:
        """Why those in flight must finish on the old engine. Otherwise the new one resumes them."""
        if reason := self.why_no_kv:
            return reason
        if self.of_text:
            return f"a reload changed {self.of_text[0]}"
        if self.context and not self.has_longer_context:
            return f"a reload may have lowered {self.context}"
        return None
