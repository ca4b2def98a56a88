"""`SIZE`: how long a new process takes to attach to a model whose writer has been killed."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

from gpu_kit.programs.common import Victim, print_result, require_room
from llm_recover.errors import GmsError
from llm_recover.gms.client import list_sets
from llm_recover.pytorch import SharedWeights
from llm_recover.servers.background import Background
from small_engine.models import Recipe, recipe_for
from small_engine.settings import Parser, parse_size, read_settings


def publish(connection: Connection, socket: Path, size: str) -> None:
    recipe = _recipe(size)
    weights = SharedWeights(socket, {}, "cuda", want="write")
    began = time.perf_counter()
    with weights.loading():
        model = recipe.load()
    weights.publish(model)
    connection.send((time.perf_counter() - began, _sample(model)))
    signal.pause()


def measure(size: str) -> dict[str, float]:
    require_room(parse_size(size))
    with _gms() as socket:
        writer = Victim(publish, socket, size)
        model = _recipe(size).build_empty()
        publish_seconds, expected = writer.receive()
        writer.kill()
        writer.exited_at()  # waits for the exit

        began = time.perf_counter()
        weights = SharedWeights(socket, {}, "cuda", want="read")
        mapped_at = time.perf_counter()
        weights.attach(model)
        torch.cuda.synchronize()
        attached_at = time.perf_counter()
        if _sample(model) != expected:
            sys.exit("the attached weights are not those that were published")
    return {
        "seconds": attached_at - began,
        "map_seconds": mapped_at - began,
        "make_and_publish_seconds": publish_seconds,
        "bytes": weights.nbytes,
        "tensors": len(expected),
    }


def _recipe(size: str) -> Recipe:
    return recipe_for(read_settings(Parser().parse_args([f"seeded:{size}", "--device=cuda"])))


def _sample(model: nn.Module) -> list[list[float]]:
    return [parameter.detach().view(-1)[-8:].tolist() for parameter in model.parameters()]


@contextmanager
def _gms() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        socket = Path(directory, "gms.sock")
        command = [sys.executable, "-P", "-m", "gms_server", f"--socket={socket}"]
        with closing(Background(command, os.environ, Path(directory, "output"))) as server:
            for _ in server.polls("Starting GMS"):
                with suppress(GmsError):
                    list_sets(socket)
                    break
            yield socket


if __name__ == "__main__":
    print_result(measure(sys.argv[1]))
