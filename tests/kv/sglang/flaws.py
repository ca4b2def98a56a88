"""What goes wrong in `kills`: faults of the device, and invariants broken on purpose."""

import random

import torch

from sglang_recover.rank.kept_kv import adoption, recording, rows, sealer, state_recorder


def delay_the_device():
    """As on a GPU, what was queued ends some steps later."""
    torch.cpu.Event.query = lambda event: random.random() < 0.6


def scribble(rig):
    """As a faulty kernel would: on the padding page and on some others, in use or not."""
    for pool in rig.keeper._layout.pools:
        for page in (0, *random.choices(range(len(pool.rows)), k=3)):
            random.choice(pool.tensors)[page, :4] = 0xFF  # not a number


def _nothing(*args):
    pass


def _seal_before_the_step(rig):
    run_batch = rig.scheduler.run_batch

    def seal_and_run(batch):
        recording._recorder._note_running(batch.reqs)
        recording._recorder.sealer.seal_all()
        return run_batch(batch)

    rig.scheduler.run_batch = seal_and_run


def _without(owner, method):
    return lambda rig: setattr(owner, method, _nothing)


FLAWS = {
    "none": _nothing,
    "seals early": _seal_before_the_step,
    "never withdraws": _without(sealer.Sealer, "withdraw"),
    "overwrites a checkpoint": _without(state_recorder.StateRecorder, "begin_step"),
    "ignores a flush": _without(sealer.Sealer, "withdraw_all"),
    "leaves dropped rows sealed": _without(rows.Rows, "free"),
    "does not verify": _without(adoption.Adoption, "drop_changed_pages"),
    "does not zero": _without(adoption.Adoption, "zero_the_rest"),
}
