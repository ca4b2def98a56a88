"""How one GPU is divided between the weights, the primary's KV cache and its shadows."""

from dataclasses import dataclass

from llm_recover.errors import UsageError
from llm_recover.system.units import MIB, format_bytes

# A shadow repeats the primary's start, but its allocator may fragment differently.
_ESTIMATE_MARGIN = 1.15
# For what the driver loads later on a shadow's behalf: kernels, communicator buffers.
_DRIVER_RESERVE = 128 * MIB
USUAL_CONTEXT_BYTES = 512 * MIB


@dataclass(frozen=True)
class Footprint:
    """What an initialised engine holds, apart from its weights and its KV cache."""

    outside_allocator: int  # context, kernels, communicators
    allocator_peak: int  # buffers, graphs and the largest step's activations
    warm_up_kv: int

    @property
    def fixed(self) -> int:
        """The part that a cap on torch's allocator does not cover."""
        return self.outside_allocator + self.warm_up_kv + _DRIVER_RESERVE

    @property
    def estimate(self) -> int:
        """Of what a shadow needs."""
        return self.fixed + int(self.allocator_peak * _ESTIMATE_MARGIN)


@dataclass(frozen=True)
class Budget:
    weights: int
    kv_without_shadows: int
    footprint: Footprint
    shadows: int
    chosen_shadow_memory: int | None

    @property
    def per_shadow(self) -> int:
        return self.chosen_shadow_memory or self.footprint.estimate

    @property
    def shadow_allocator_limit(self) -> int:
        return self.per_shadow - self.footprint.fixed

    @property
    def kv(self) -> int:
        return self.kv_without_shadows - self.shadows * self.per_shadow

    def require(self, kv_needed: int, engine_advice: str) -> None:
        """Raise, with the numbers, unless the shadows fit beside `kv_needed` bytes of KV cache."""
        if not self.shadows:
            return
        if self.shadow_allocator_limit <= 0:
            raise UsageError(
                f"--recover-shadow-memory {format_bytes(self.per_shadow)} is too small: a shadow "
                f"needs {format_bytes(self.footprint.fixed)} before its first tensor, and about "
                f"{format_bytes(self.footprint.fixed + self.footprint.allocator_peak)} in all"
            )
        if self.kv < kv_needed:
            raise UsageError(
                f"no shadow fits on this GPU: beside {format_bytes(self.weights)} of weights there "
                f"are {format_bytes(self.kv_without_shadows)} for the KV cache and the shadows, "
                f"but the cache needs {format_bytes(kv_needed)} and the shadows {self.shadows} x "
                f"{format_bytes(self.per_shadow)}. {engine_advice}, or lower --recover-shadows "
                "(0 still restarts on resident weights) or --recover-shadow-memory"
            )

    def summary(self, kv: int, kv_alone: int) -> str:
        """With `kv` bytes of KV cache, where an engine without shadows would have `kv_alone`."""
        given_up = 1 - kv / max(kv_alone, 1)
        return (
            f"weights {format_bytes(self.weights)} (once, in GMS), KV cache {format_bytes(kv)}, "
            f"{self.shadows} shadow(s) of {format_bytes(self.per_shadow)} each; "
            f"{given_up:.1%} of the KV cache given up"
        )
