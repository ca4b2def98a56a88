"""What clients have set through the serving engine's routes, which the next one must have too."""

import logging

from llm_recover.contract.control import Call, Setting, SettingChanged
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.alerts import Alerts

logger = logging.getLogger(__name__)


class WantedSettings:
    def __init__(self, alerts: Alerts, timeout: float) -> None:
        self._alerts, self._timeout = alerts, timeout
        self._wanted: dict[str, Setting] = {}  # by subject, in the order of their last changes

    @property
    def unrepeatable(self) -> list[str]:
        return [setting.about for setting in self._wanted.values() if setting.call is None]

    def change(self, change: SettingChanged) -> None:
        self._wanted.pop(change.subject, None)
        if change.setting:
            self._wanted[change.subject] = change.setting

    def is_behind(self, parked: EngineHandle) -> bool:
        return bool(self._outdated(parked) or self._due(parked, is_promoted=False))

    async def give_to(self, engine: EngineHandle, is_promoted: bool = False) -> None:
        """An engine that cannot take an essential setting has failed."""
        async with engine.state_lock:
            if not engine.is_ready:
                return
            for subject in self._outdated(engine):
                if undo := engine.settings.pop(subject).undo:
                    await self._replay(engine, undo)
                engine.missing_settings.pop(subject, None)
            for subject, setting in self._due(engine, is_promoted).items():
                await self._give(engine, subject, setting)
            if not engine.missing_settings:
                self._alerts.clear("settings")

    def forget_unrepeatable(self) -> None:
        """Their engine is gone."""
        if lost := self.unrepeatable:
            logger.warning("lost with the engine: %s (%d in all)", lost[0], len(lost))
            self._wanted = {subject: s for subject, s in self._wanted.items() if s.call}

    def _outdated(self, engine: EngineHandle) -> list[str]:
        held = engine.settings.items()
        return [subject for subject, setting in held if self._wanted.get(subject) is not setting]

    def _due(self, engine: EngineHandle, is_promoted: bool) -> dict[str, Setting]:
        return {
            subject: setting
            for subject, setting in self._wanted.items()
            if setting.call
            and (is_promoted or setting.while_parked)
            and engine.settings.get(subject) is not setting
        }

    async def _give(self, engine: EngineHandle, subject: str, setting: Setting) -> None:
        assert setting.call is not None
        engine.settings[subject] = setting
        engine.has_taken_settings = True
        if await self._replay(engine, setting.call) or engine.is_dead:
            return
        if setting.is_essential:
            engine.fail("exit", f"it did not accept {setting.about}")
        else:
            engine.missing_settings[subject] = setting.about
            self._alerts.set("settings", f"{engine.id} did not accept {setting.about}")

    async def _replay(self, engine: EngineHandle, call: Call) -> bool:
        if engine.is_dead:
            return False
        command = engine.ask_server("replay", call=call)
        outcome = await engine.require(command, f"repeat {call.path}", self._timeout)
        return bool(outcome and outcome["accepted"])
