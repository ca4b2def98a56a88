"""What runs in vLLM's workers.

vLLM makes a `cuda_worker.CudaWorker` for each GPU. Other processes use `calls.WorkerCalls`, and the
engine core uses `warm_up_blocks.WarmUpLimit`.
"""
