"""What one engine has been given of the clients' adapters and settings."""

import asyncio
from dataclasses import dataclass, field

from llm_recover.contract.client_state import Adapter, Setting


@dataclass
class GivenState:
    adapters: dict[str, Adapter] | None = None  # None if they are not known
    # For the candidate of a reload: those that its own command names.
    named_adapters: dict[str, Adapter] | None = None
    missing_adapters: list[str] = field(default_factory=list)
    settings: dict[str, Setting] = field(default_factory=dict)  # by subject
    missing_settings: dict[str, str] = field(default_factory=dict)  # what each subject is about
    has_taken_settings: bool = False  # ever, since its memory may still hold them
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
