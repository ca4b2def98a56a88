"""What a client can set in the scriptable engine: names with values, of several kinds."""

from llm_recover.contract.client_state import Call, Setting
from llm_recover.contract.control import SettingChanged


class ScriptedSettings:
    def __init__(self, engine):
        self._engine = engine
        self.values = {}

    def change(self, name=None, value=None, kind="plain"):
        """A client's request. Returns the values as they are afterwards."""
        if name:
            self._set(name, value)
            setting = Setting(
                f"the {kind} setting",
                None if kind == "unrepeatable" else _call(name, value or ""),
                while_parked=kind != "late",
                undo=_call(name, ""),
                is_essential=kind != "optional",
            )
            self._engine.line.send(SettingChanged(name, setting if value else None))
        return self.values

    async def replay(self, operation):
        if self._engine.scripted("refuse-settings"):
            return False
        self._set(operation.call.query.decode(), operation.call.body.decode())
        print(f"replayed while {'parked' if self._engine.parked else 'promoted'}")
        return True

    def _set(self, name, value):
        self.values.pop(name, None)
        if value:
            self.values[name] = value


def _call(name, value):
    return Call("POST", "/set", name.encode(), value.encode())
