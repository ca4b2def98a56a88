"""A request that is sent again computes its prompt itself.

An earlier engine may have read the peer's blocks, and the peer has then used them for others.
"""

import copy

from vllm.v1.engine import EngineCoreRequest

from llm_recover.engine.server import repeats

_KEY = "kv_transfer_params"


def forget_remote_blocks(request: EngineCoreRequest) -> None:
    params = request.sampling_params
    if not (repeats.count() and params and params.extra_args and params.extra_args.get(_KEY)):
        return
    typed = params.extra_args[_KEY]
    local = {name: value for name, value in typed.items() if not name.startswith("remote_")}
    request.sampling_params = copy.copy(params)  # the choices share theirs
    request.sampling_params.extra_args = {
        **params.extra_args,
        _KEY: {**local, "do_remote_prefill": False},
    }
