"""What clients have set through the serving engine's routes, which the next one must have too."""

import logging

from llm_recover.contract import operations
from llm_recover.contract.client_state import Call, Setting
from llm_recover.contract.control import SettingChanged
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.alerts import Alerts

logger = logging.getLogger(__name__)


class WantedSettings:
    def __init__(self, alerts: Alerts, timeout: float) -> None:
        self._alerts = alerts
        self._timeout = timeout
        self._wanted: dict[str, Setting] = {}  # by subject, in the order of their last changes

    @property
    def unrepeatable(self) -> list[str]:
        return [setting.about for setting in self._wanted.values() if setting.call is None]

    @property
    def may_pause(self) -> bool:
        """Whether a promoted engine may have been told to run no request."""
        return any(setting.call and not setting.while_parked for setting in self._wanted.values())

    def change(self, change: SettingChanged) -> None:
        self._wanted.pop(change.subject, None)
        if change.setting:
            self._wanted[change.subject] = change.setting

    def is_behind(self, parked: EngineHandle) -> bool:
        return bool(self._outdated(parked) or self._due(parked, is_promoted=False))

    async def give_to_parked(self, engine: EngineHandle) -> None:
        await self._give_all(engine, is_promoted=False)

    async def give_to_promoted(self, engine: EngineHandle) -> None:
        if lost := self.unrepeatable:
            logger.warning("lost with the engine: %s (%d in all)", lost[0], len(lost))
            self._wanted = {subject: kept for subject, kept in self._wanted.items() if kept.call}
        await self._give_all(engine, is_promoted=True)

    async def _give_all(self, engine: EngineHandle, is_promoted: bool) -> None:
        """An engine that cannot take an essential setting has failed."""
        async with engine.given.lock:
            if not engine.is_ready:
                return
            for subject in self._outdated(engine):
                if undo := engine.given.settings.pop(subject).undo:
                    await self._replay(engine, undo)
                engine.given.missing_settings.pop(subject, None)
            for subject, setting in self._due(engine, is_promoted).items():
                await self._give(engine, subject, setting)
            if not engine.given.missing_settings:
                self._alerts.clear("settings")

    def _outdated(self, engine: EngineHandle) -> list[str]:
        held = engine.given.settings.items()
        return [subject for subject, setting in held if self._wanted.get(subject) is not setting]

    def _due(self, engine: EngineHandle, is_promoted: bool) -> dict[str, Setting]:
        return {
            subject: setting
            for subject, setting in self._wanted.items()
            if setting.call
            and (is_promoted or setting.while_parked)
            and engine.given.settings.get(subject) is not setting
        }

    async def _give(self, engine: EngineHandle, subject: str, setting: Setting) -> None:
        assert setting.call is not None
        engine.given.settings[subject] = setting
        engine.given.has_taken_settings = True
        if await self._replay(engine, setting.call) or engine.is_dead:
            return
        if setting.is_essential:
            engine.fail("exit", f"it did not accept {setting.about}")
        else:
            engine.given.missing_settings[subject] = setting.about
            self._alerts.set("settings", f"{engine.id} did not accept {setting.about}")

    async def _replay(self, engine: EngineHandle, call: Call) -> bool:
        if engine.is_dead:
            return False
        command = engine.links.ask_server(operations.Replay(call))
        is_accepted = await engine.require(command, f"repeat {call.path}", self._timeout)
        return bool(is_accepted)
