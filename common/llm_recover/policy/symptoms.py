"""What the supervisor saw of an engine's end. Facts only: `poison.origin` draws the conclusion."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Symptoms:
    exception: str | None = None  # the type's name, if one of its processes reported an error
    message: str = ""  # its whole report. It may quote a request, and so is never logged
    exit_status: int | None = None  # of the first process to die; negative for a signal
    is_out_of_memory: bool = False  # the kernel killed for memory in the seconds before a SIGKILL
    was_stopped: bool = False  # it hung with a process stopped by a signal

    def joined(self, later: "Symptoms") -> "Symptoms":
        """With another host's. An exception here may be a complaint about a death there."""
        return Symptoms(
            self.exception or later.exception,
            self.message or later.message,
            later.exit_status if self.exit_status is None else self.exit_status,
            self.is_out_of_memory or later.is_out_of_memory,
            self.was_stopped or later.was_stopped,
        )
