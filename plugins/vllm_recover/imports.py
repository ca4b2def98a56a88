"""What the engines' parent imports for vLLM. None of it loads plugins or starts the CUDA driver."""

MODULES = (
    "vllm",  # before torch, for which it sets variables
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.layers.quantization.online.base",
)
