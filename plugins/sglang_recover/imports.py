"""What the engines' parent imports for SGLang. None of it loads plugins."""

import os

from llm_recover.options import CPU_VARIABLE, is_on

_LIBRARIES = (
    "sglang",  # before torch, whose caches it moves
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.lowering",
    "torch.distributed.tensor",
    "torchvision",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "transformers.models.auto.processing_auto",
    "compressed_tensors",
    "openai.types.responses",
    "fastapi",
    "uvicorn",
)
# On a GPU these ask the driver for the device's features as they are imported.
_ONLY_WITHOUT_GPU = (
    "sglang.cli.serve",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
    "sglang.srt.model_executor.model_runner_components.cuda_graph_setup",
)
# SGLang sets these before it starts a process, and a library reads them as it is imported.
_SET_FOR_CHILDREN = {
    "CUTE_DSL_LOG_LEVEL": "30",
    "CUTE_DSL_LOG_TO_CONSOLE": "1",
    "SGLANG_ENABLE_TORCH_COMPILE": "0",
}


def modules() -> tuple[str, ...]:
    return _LIBRARIES + _ONLY_WITHOUT_GPU if is_on(CPU_VARIABLE, os.environ) else _LIBRARIES


def environment() -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in _SET_FOR_CHILDREN.items()}
