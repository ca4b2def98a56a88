"""Every file of a real engine changes under a running replica, and only a restart shows it."""

import json
import shutil
from types import SimpleNamespace

import pytest

from harness.checkpoints import write_adapter, write_llama
from harness.engines import ENGINES, SGLANG, Protected, Stock, cpu_environment
from harness.snapshots import flip_bit, snapshot_variables

pytestmark = pytest.mark.engine

TEXT = "The capital of France is"


def write_model(folder, version):
    """Each version has its own weights, template, tokenizer and sampling defaults."""
    write_llama(folder, seed=version)
    template = "{% for m in messages %}" + "Listen: " * version + "{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Prepend", "prepend": " so" * version}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 1 / version**3}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


class Files:
    """A model behind a link, or on the hub, with an adapter and a --config."""

    def __init__(self, kind, directory, hub):
        self.kind, self.directory, self.hub = kind, directory, hub
        self.config = directory / "config.yaml"

    def write(self, version):
        folder = write_model(self.directory / f"v{version}", version)
        adapter = write_adapter(self.directory / "adapter", seed=version, base=folder)
        if self.hub:
            self.hub.push("org/model", folder)
            self.hub.push("org/adapter", adapter)
            self.model, self.adapter = "org/model", "org/adapter"
        else:
            (self.directory / "current").unlink(missing_ok=True)
            (self.directory / "current").symlink_to(folder)
            self.model, self.adapter = str(self.directory / "current"), str(adapter)
        self.key = f"key-{version}"
        is_sglang = self.kind is SGLANG
        settings = {"model-path" if is_sglang else "model": self.model, "api-key": self.key}
        if is_sglang:
            settings["admin-api-key"] = self.key
        if not self.hub:  # or the model's name serves, which must not become a copy's path
            settings["served-model-name"] = f"name-{version}"
        self.config.write_text(json.dumps(settings))

    def command(self, model, port, *flags, venv=None):
        """In place of an `EngineKind`'s, since the model and the key are in the file."""
        program = self.kind.command(model, port)[:2]
        if self.kind is SGLANG:  # its other command wants the model on the command line
            program = [program[0].with_name("python"), "-m", "sglang.launch_server"]
        flags += (
            "--lora-paths" if self.kind is SGLANG else "--lora-modules",
            f"named={self.adapter}",
        )
        return [*program, "--config", self.config, "--host", "127.0.0.1", "--port", port, *flags]


def observe(server, kind, key):
    server.http.headers["Authorization"] = f"Bearer {key}"
    server.wait_until_up()
    cards = server.http.get("/v1/models").json()["data"]
    name = cards[0]["id"]

    def chat(model):
        body = {"model": model, "messages": [{"role": "user", "content": TEXT}], "max_tokens": 8}
        answer = server.http.post("/v1/chat/completions", json=body | {"ignore_eos": True})
        assert answer.status_code == 200, answer.text
        return answer.json()["choices"][0]["message"]["content"], answer.json()["usage"][
            "prompt_tokens"
        ]

    adapters = sorted(card["id"] for card in cards[1:])
    return SimpleNamespace(
        cards=sorted((card["id"], card["root"]) for card in cards),
        tokens=server.http.post("/tokenize", json={"model": name, "prompt": TEXT}).json()["tokens"],
        chat=chat(name),
        adapted=[chat(f"{name}:{adapter}" if kind is SGLANG else adapter) for adapter in adapters],
    )


def load_adapter(server, files):
    server.http.headers["Authorization"] = f"Bearer {files.key}"
    server.wait_until_up().change_adapter(files.kind, "load", "loaded", files.adapter)


@pytest.mark.parametrize(
    ("engine", "place", "until"),
    [
        ("sglang", "disk", "failovers"),
        *(
            pytest.param(engine, place, "restart", marks=pytest.mark.long)
            for engine in ENGINES
            for place in ("disk", "hub")
        ),
    ],
)
def test_three_failovers_change_nothing_and_a_restart_gives_what_stock_does(
    engine, place, until, criu, hub, tmp_path
):
    kind = ENGINES[engine]
    files = Files(kind, tmp_path, hub if place == "hub" else None)
    files.write(1)
    env = cpu_environment(**kind.forking, **snapshot_variables(tmp_path / "snapshots"))
    env |= {name: str(value) for name, value in hub.env.items()}
    lora_flags = kind.lora_flags
    if kind is SGLANG:
        lora_flags = lora_flags[:-2]  # without the admin's key, which is in the file
    flags = *kind.cpu_flags, *lora_flags

    with Protected(files, tmp_path / "first", *flags, env=env, via=kind.supervisor) as replica:
        load_adapter(replica, files)
        snapshot = replica.wait_for_snapshot()
        first, first_key = observe(replica, kind, files.key), files.key
        assert first.adapted[0] == first.adapted[1] != first.chat

        files.write(2)
        write_model(tmp_path / "v1", 3)
        shutil.rmtree(hub.env["HF_HUB_CACHE"] if files.hub else tmp_path / "v1")
        for number, path in enumerate(["shadow", "snapshot", "gms"], 1):
            replica.wait_for("parked")
            if path == "gms":
                shutil.rmtree(replica.wait_for_unpacking())
                flip_bit(snapshot / "images.data", 0.01)
            (replica.kill_primary if path == "shadow" else replica.kill_all_engines)()
            assert replica.wait_for_recovery(number).path == path
            assert observe(replica, kind, first_key) == first
        replica.wait_for_snapshot()
        assert f"{files.config} has changed" in replica.status().changed_inputs
        assert replica.wait_for("parked")
    if until == "failovers":
        return

    with Protected(files, tmp_path / "second", *flags, env=env, via=kind.supervisor) as replica:
        load_adapter(replica, files)
        assert replica.wait_for("serving").started_from == "cold"
        restarted = observe(replica, kind, files.key)
    with Stock(files, tmp_path / "stock", *flags, env=env) as stock:
        load_adapter(stock, files)
        assert restarted == observe(stock, kind, files.key)
    assert restarted.tokens != first.tokens
    assert restarted.chat[1] - len(restarted.tokens) != first.chat[1] - len(first.tokens)
    assert restarted.adapted != first.adapted
