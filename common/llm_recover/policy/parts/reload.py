"""What is known of a reload while it is under way. `policy.reloading` has the rules."""

from dataclasses import dataclass


@dataclass
class Reload:
    candidate: str | None = None  # the engine of the new command, once it is started
    is_on_trial: bool = False  # the old primary has made way for it
    why_no_kv: str | None = None
    failure: str | None = None  # why it must be abandoned
