"""Every route in the installed engines' source has a class, also those that flags turn on."""

import ast
import re

import pytest

import sglang_recover.routes
import vllm_recover.routes
from harness.servers import ROOT
from llm_recover.contract.client_state import Call
from llm_recover.contract.plugin import plugin_for
from llm_recover.errors import UsageError

_DECLARES = re.compile(r"\b(app|router)\.(api_route|add_api_route|get|post|put|delete|websocket)\(")
_VERBS = {"api_route", "add_api_route", "get", "post", "put", "delete", "websocket"}
# Servers of their own.
_NOT_THE_API = {
    "vllm": ("dp_supervisor.py",),
    "sglang": ("engine_info_bootstrap_server.py",),
}


def declared_routes(folder, skipped):
    for file in folder.rglob("*.py"):
        source = file.read_text()
        if file.name in skipped or not _DECLARES.search(source):
            continue
        for node in ast.walk(ast.parse(source)):
            is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            if (
                is_call
                and node.func.attr in _VERBS
                and _DECLARES.search(f"{ast.unparse(node.func)}(")
            ):
                # The path itself, or the default of the variable that names it.
                texts = [
                    n.value
                    for a in node.args[:1]
                    for n in ast.walk(a)
                    if isinstance(n, ast.Constant)
                ]
                yield from (text for text in texts if str(text).startswith("/"))


@pytest.mark.engine
@pytest.mark.parametrize("venv", ["vllm", "vllm-previous", "sglang"])
def test_no_route_lacks_a_class(venv):
    engine = venv.partition("-")[0]
    package = next(ROOT.glob(f".venv-{venv}/lib/*/site-packages/{engine}"))
    folder = package / ("srt/entrypoints" if engine == "sglang" else "entrypoints")
    classes = sglang_recover.routes.CLASSES if engine == "sglang" else vllm_recover.routes.classes()
    declared = set(declared_routes(folder, _NOT_THE_API[engine]))
    assert len(declared) > 50
    assert declared - classes.keys() == set()


class Extension:
    def describe(self):
        pass


@pytest.mark.parametrize(
    ("extension", "body", "is_allowed"),
    [
        (f"{__name__}.Extension", b'{"method": "describe"}', True),
        (f"{__name__}.Extension", b'{"method": "reload_weights"}', False),
        (f"{__name__}.Extension", b"[", False),
        ("", b'{"method": "describe"}', False),
    ],
)
def test_only_the_users_own_worker_methods_can_be_called(extension, body, is_allowed):
    route = vllm_recover.routes.classes(extension)["/collective_rpc"]
    assert route.unless(Call("POST", "/collective_rpc", b"", body)) == is_allowed


def service_of(engine, *flags):
    command = [engine, "serve", "model", *flags]
    return plugin_for(command).describe(command)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_only_an_engines_own_harmless_routes_are_sent_again(engine):
    service = service_of(engine)
    for route in ("/v1/embeddings", "/v1/responses/resp_1/cancel"):
        assert route in service.repeatable_routes
    for route in ("/mine", "/mine/v1/embeddings", "/collective_rpc"):
        assert route not in service.repeatable_routes
    assert "/v1/responses/resp_1/cancel" in service.steering_routes
    assert not service.runs_tools
    assert service_of(engine, "--tool-server", "demo").runs_tools


@pytest.mark.parametrize(
    "flags", ["--root-path /llm", "--root-path=/llm", "--root_path /llm", "--root-p /llm"]
)
def test_vllms_root_path_is_read_however_it_is_spelt(flags):
    assert service_of("vllm", *flags.split()).root_path == "/llm"


@pytest.mark.parametrize(
    ("engine", "variable"),
    [("vllm", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"), ("sglang", "SGLANG_TIMEOUT_KEEP_ALIVE")],
)
def test_idle_connections_last_as_long_as_with_stock(engine, variable, monkeypatch):
    assert service_of(engine).idle_seconds == 5
    monkeypatch.setenv(variable, " 75 ")
    assert service_of(engine).idle_seconds == 75
    monkeypatch.setenv(variable, "1m")
    with pytest.raises(UsageError, match=variable):
        service_of(engine)
