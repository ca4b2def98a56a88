"""What a change of each of vLLM's flags means for a reload."""

from llm_recover.contract.flags import FlagKinds

_FIXED = """
    --tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp
    --data-parallel-size-local -dpl --prefill-context-parallel-size -pcp --device-ids
    --decode-context-parallel-size -dcp --gpu-memory-utilization --device-memory-utilization
    --kv-cache-memory-bytes --num-gpu-blocks-override
"""
_OF_MODEL = """
    --dtype --quantization -q --quantization-config --kv-cache-dtype --kv-cache-dtype-skip-layers
    --mamba-cache-dtype --mamba-ssm-cache-dtype --hf-overrides --hf-config-path --model-impl
    --model-class-overrides --runner --convert --pooler-config --logprobs-mode --logits-processors
    --disable-sliding-window
"""
_OF_TEXT = """
    --chat-template --chat-template-content-format --default-chat-template-kwargs --tokenizer
    --tokenizer-mode --enable-auto-tool-choice --tool-call-parser --tool-parser-plugin
    --reasoning-parser --reasoning-parser-plugin --generation-config --override-generation-config
    --response-role --enable-prompt-tokens-details --enable-force-include-usage --max-logprobs
    --middleware --root-path
"""
_HARMLESS = """
    --api-key --served-model-name --allowed-origins --allowed-methods --allowed-headers
    --allow-credentials --enable-log-requests --enable-log-outputs --enable-log-deltas --max-log-len
    --disable-log-stats --log-error-stack --log-level --uvicorn-log-level --disable-fastapi-docs
    --disable-uvicorn-access-log --disable-access-log-for-endpoints --enable-request-id-headers
    --max-num-seqs --max-num-batched-tokens
"""

FLAG_KINDS = FlagKinds(
    fixed=_FIXED.split(),
    of_model=_OF_MODEL.split(),
    of_text=_OF_TEXT.split(),
    harmless=_HARMLESS.split(),
    context="--max-model-len",
    key_variable="VLLM_API_KEY",
)
