"""What the tests do inside an engine's worker, whichever engine it is.

After SIGUSR1 the next step raises. After SIGUSR2 it writes to the model's first parameter. After
SIGRTMIN it deadlocks. After `SLOW_STEP` each of its layers takes 0.6 s.
"""

import os
import re
import signal
import threading
import time

import torch
import xxhash

SLOW_STEP = signal.SIGRTMAX - 1

_armed = []


def arm_on_signals():
    for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN, SLOW_STEP):
        signal.signal(signum, lambda signum, _: _armed.append(signum))


def deadlock_if_armed(*_):
    if signal.SIGRTMIN in _armed:
        threading.Event().wait(600)


def before_step(model):
    deadlock_if_armed()
    if signal.SIGUSR1 in _armed:
        raise RuntimeError("an injected fault")
    if signal.SIGUSR2 in _armed:
        next(model.parameters()).data.fill_(0)
        raise AssertionError("the write to the weights went through")
    if SLOW_STEP in _armed:
        _armed.remove(SLOW_STEP)
        for name, module in model.named_modules():
            if re.search(r"layers\.\d+$", name):
                _delay_once(module)


def _delay_once(layer):
    def delay(*_):
        hook.remove()
        time.sleep(0.6)

    hook = layer.register_forward_pre_hook(delay)


def stall_before_commit():
    """With STALL_RANK set, that rank holds its write lease and never commits."""
    if "STALL_RANK" not in os.environ:
        return
    from llm_recover.pytorch.writer import ModelWriter

    commit = ModelWriter.commit

    def stall(*args):
        if torch.distributed.get_rank() == int(os.environ["STALL_RANK"]):
            print(f"stalled in pid {os.getpid()}", flush=True)
            threading.Event().wait(600)
        commit(*args)

    ModelWriter.commit = stall


def corrupt_reader():
    """In the engine that CORRUPT_READER names, two rows of one matrix change places."""
    if os.environ.get("CORRUPT_READER") != os.environ.get("LLM_RECOVER_ENGINE_ID", ""):
        return
    from llm_recover.pytorch.reader import ModelReader

    attach = ModelReader.attach

    def attach_wrongly(reader, model, *args, **kwargs):
        attach(reader, model, *args, **kwargs)
        weight = [p for n, p in model.named_parameters() if n.endswith("down_proj.weight")][-1]
        weight.data = weight.data[[1, 0, *range(2, len(weight))]]

    ModelReader.attach = attach_wrongly


def digest(tensors):
    """Of the bytes of CPU tensors, one after another."""
    hasher = xxhash.xxh3_64()
    for tensor in tensors:
        hasher.update(tensor.contiguous().view(torch.uint8).numpy())
    return hasher.hexdigest()


def describe_parameters(model):
    return {
        name: [parameter.data_ptr(), parameter.nbytes, digest([parameter.data.cpu()])]
        for name, parameter in model.named_parameters()
    }
