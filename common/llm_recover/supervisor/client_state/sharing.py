"""Keeps parked engines up to date with both the adapters and the settings."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from llm_recover.contract.control import AdaptersChanged, SettingChanged
from llm_recover.supervisor.client_state.adapters import WantedAdapters
from llm_recover.supervisor.client_state.responses import StoredResponses
from llm_recover.supervisor.client_state.settings import WantedSettings
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.alerts import Alerts


class ClientState:
    def __init__(
        self,
        alerts: Alerts,
        timeout: float,
        adapters_folder: Path,
        until_open_requests_end: Callable[[], Awaitable[None]],
    ) -> None:
        self.adapters = WantedAdapters(alerts, timeout, adapters_folder, until_open_requests_end)
        self.settings = WantedSettings(alerts, timeout)
        self.responses = StoredResponses()  # an engine fetches these as it needs them

    def change(self, change: AdaptersChanged | SettingChanged) -> None:
        if isinstance(change, AdaptersChanged):
            self.adapters.change(change)
        else:
            self.settings.change(change)

    def is_behind(self, parked: EngineHandle, with_settings: bool) -> bool:
        if self.adapters.is_behind(parked):
            return True
        return with_settings and self.settings.is_behind(parked)

    async def give_to(self, parked: EngineHandle, with_settings: bool) -> None:
        await self.adapters.give_to(parked)
        if with_settings:
            await self.settings.give_to_parked(parked)

    def lacking(self, successor: EngineHandle | None) -> list[str]:
        """What the next engine would not have. None stands for one that is yet to start."""
        settings = self.settings.unrepeatable
        adapters = self.adapters.unpinned
        if successor:
            settings += successor.given.missing_settings.values()
            adapters += successor.given.missing_adapters
        named_adapters = [f"the LoRA adapter {name!r}" for name in adapters]
        return list(dict.fromkeys([*settings, *named_adapters]))
