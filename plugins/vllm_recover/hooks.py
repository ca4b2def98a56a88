"""Every patch that the plugin makes to vLLM, and why no extension point serves.

All else goes through official ones: `--middleware`, `worker_cls` and `register_model_loader`.
`lora.py` wraps the methods of one object, through which every adapter is loaded. Others last only
for a part of the start: a loader's `create_model`, the CPU worker's KV allocation, and those in
`probe.py`, `same_start.py` and `llm_recover.engine.rank.gloo`.
A missing target raises, so that an engine never runs half protected.
"""

import functools
from collections.abc import Callable
from typing import Any

from llm_recover.engine.supervision import is_supervised


def wrap(owner: object, name: str, wrapper: Callable[..., Any], static: bool = False) -> None:
    """Replace `owner.name` with `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, staticmethod(wrapped) if static else wrapped)


def install_everywhere() -> None:
    from vllm.config import ModelConfig

    from vllm_recover.server import inputs

    # The model's path is in the key of every cache of compiled code.
    wrap(ModelConfig, "compile_factors", inputs.compile_factors)


def install_in_launcher() -> None:
    from vllm.engine.arg_utils import EngineArgs

    from vllm_recover import config, flags

    # Plugins cannot add flags. This is the only part of the parser built after they load.
    wrap(EngineArgs, "add_cli_args", flags.add_flags, static=True)
    if is_supervised():
        # Only a platform may adjust the resolved configuration, and the user's must stay.
        wrap(EngineArgs, "create_engine_config", config.create_engine_config)


def install_in_api_server() -> None:
    from vllm.multimodal.media.connector import MediaConnector
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import OutputProcessor

    from vllm_recover.server import prompts, resume

    # All routes' generations pass these two, where a stream is recorded and replayed.
    wrap(AsyncLLM, "add_request", resume.add_request)
    wrap(OutputProcessor, "add_request", resume.register_choice)
    # By now a request has its prompt, and has not yet been divided into its choices.
    wrap(InputProcessor, "assign_request_id", resume.keep_prompt, static=True)
    # A connector of ours would displace the user's.
    wrap(MediaConnector, "load_from_url_async", prompts.load_from_url)


def install_in_core() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCoreProc

    from vllm_recover import core

    # The engine core's class cannot be chosen, and nothing announces its failure in time.
    wrap(EngineCoreProc, "run_busy_loop", core.run_busy_loop)
    # No request can bring output with it, and a scheduler class of ours would displace the user's.
    wrap(EngineCoreProc, "preprocess_add_request", core.seed_request)
    wrap(Scheduler, "_handle_blocked_waiting_request", core.seed_grammar)
    # vLLM's own parking (sleep mode, /checkpoint/*) excludes other features, releases the
    # communicators, opens routes that we would have to hide, and does not run on a CPU.
    EngineCoreProc.recover_park = core.park
    EngineCoreProc.recover_promote = core.promote
    EngineCoreProc.recover_warm_up = core.probe
    EngineCoreProc.recover_has_work = core.has_work
