"""The LoRA adapters of the serving engine, which every other one is to have too."""

from llm_recover.engine.control import Adapter, AdaptersChanged
from llm_recover.supervisor.engine import Engine
from llm_recover.supervisor.status import Alerts


class Adapters:
    def __init__(self, alerts: Alerts, timeout: float) -> None:
        self._alerts, self._timeout = alerts, timeout
        self._wanted: dict[str, Adapter] = {}

    def begin_with(self, adapters: dict[str, Adapter]) -> None:
        self._wanted = adapters

    def change(self, change: AdaptersChanged) -> None:
        others = {name: held for name, held in self._wanted.items() if name != change.name}
        self._wanted = others | ({change.name: change.adapter} if change.adapter else {})

    async def give_to(self, engine: Engine) -> None:
        """An adapter that cannot be loaded raises an alert, and the engine serves without it."""
        async with engine.adapters_lock:
            wanted = self._wanted
            if wanted == engine.adapters or not engine.is_ready:
                return
            command = engine.ask_server("set_adapters", wanted=wanted)
            problems = await engine.require(command, "load its adapters", self._timeout)
            if problems is None:
                return
            engine.adapters = wanted
            self._alerts.clear("adapters")
            if problems:
                named = "; ".join(f"{name!r}: {why!r}" for name, why in problems.items())
                self._alerts.set("adapters", f"{engine.id} could not load the LoRA adapter {named}")
