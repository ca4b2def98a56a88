"""`harness.faults` in SGLang's schedulers and detokenizer, as a plugin.

With DESCRIBE_PARAMETERS set, each engine writes its parameters' digests to that directory.
"""

import json
import os
import sys
from pathlib import Path

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_DETOKENIZER = "sglang.srt.managers.detokenizer_manager"


def register():
    if not sys.modules.keys() & {"sglang.srt.managers.scheduler", _DETOKENIZER}:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from harness import faults, poison

    def before_step(runner, forward_batch, *args, **kwargs):
        if forward_batch.forward_mode.is_extend() and forward_batch.input_ids.is_cpu:
            poison.raise_if_poisoned(forward_batch.input_ids.tolist())
        faults.before_step(runner.model)

    def describe(result, runner):
        path = Path(os.environ["DESCRIBE_PARAMETERS"]) / f"{os.getpid()}.json"
        path.write_text(json.dumps(faults.describe_parameters(runner.model)))

    faults.arm_on_signals()
    detokenize = f"{_DETOKENIZER}.DetokenizerManager.handle_batch_token_id_out"
    HookRegistry.register(detokenize, faults.deadlock_if_armed, HookType.BEFORE)
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    faults.stall_before_commit()
    faults.corrupt_reader()
    HookRegistry.register(f"{_RUNNER}.forward", before_step, HookType.BEFORE)
    if "DESCRIBE_PARAMETERS" in os.environ:
        HookRegistry.register(f"{_RUNNER}.load_model", describe, HookType.AFTER)
