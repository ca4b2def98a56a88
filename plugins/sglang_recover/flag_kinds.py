"""What a change of each of SGLang's flags means for a reload."""

from llm_recover.contract.flags import FlagKinds

_FIXED = """
    --tp-size --tensor-parallel-size --pp-size --pipeline-parallel-size --dp-size
    --data-parallel-size --base-gpu-id --gpu-id-step --device --mem-fraction-static
"""
_OF_MODEL = """
    --dtype --quantization --quantization-param-path --kv-cache-dtype --mamba-ssm-dtype
    --json-model-override-args --model-impl --is-embedding --enable-fp32-lm-head
"""
_OF_TEXT = """
    --chat-template --completion-template --tokenizer-path --tokenizer-mode --tool-call-parser
    --reasoning-parser --sampling-defaults --preferred-sampling-params --enable-cache-report
    --allow-auto-truncate
"""
_HARMLESS = """
    --api-key --admin-api-key --served-model-name --log-level --log-level-http --log-requests
    --log-requests-level --log-requests-format --log-requests-target --decode-log-interval
    --enable-metrics --max-running-requests
"""

FLAG_KINDS = FlagKinds(
    fixed=_FIXED.split(),
    of_model=_OF_MODEL.split(),
    of_text=_OF_TEXT.split(),
    harmless=_HARMLESS.split(),
    context="--context-length",
)
