"""Writes the matrix in `docs/models.md` from `results.json`.

After a change to the cells or their marks, run `python -m tests.matrix.page`. It gives the file the
cells that the tests have, and runs none. `pytest --record-cells` records outcomes.
"""

import re
from pathlib import Path

import pytest

from tests.matrix import results

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "models.md"
_TABLE = re.compile(r"^\| Model or feature .*\n(\|.*\n)*", re.MULTILINE)

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
TITLES = {
    "dense": "Dense, with tied embeddings",
    "moe": "Mixture of experts",
    "mla": "MLA",
    "hybrid": "Hybrid Mamba",
    "fp8": "FP8 weights, one scale for each tensor",
    "block-fp8": "FP8 weights, in blocks",
    "nvfp4": "NVFP4 weights (ModelOpt)",
    "awq": "4-bit AWQ",
    "gptq": "4-bit GPTQ",
    "int8": "INT8 (compressed-tensors)",
    "fp8-kv": "FP8 KV cache, with scales other than 1",
    "lora": "LoRA, loaded at run time",
    "draft": "Speculative decoding with a draft model",
    "vision": "Vision and language",
    "qwen3_next_fp8": "Qwen3-Next, a hybrid, with three MTP drafts: FP8 on sm_90",
    "qwen3_next_nvfp4": "The same in NVFP4, on sm_100",
    "deepseek_v4_fp8": "DeepSeek-V4: FP8 on sm_90",
    "deepseek_v4_nvfp4": "The same in NVFP4, on sm_100",
    "glm_fp8": "GLM-5.2: FP8 on sm_90",
    "glm_nvfp4": "The same in NVFP4, on sm_100",
}
# From the strongest.
CHECKS = {"equal": "Equal to stock", "structure": "Structure checked", "cache": "Cache parks"}


def describe(recorded, engine, row):
    parts = []
    for check, text in CHECKS.items():
        if result := recorded.get(f"{engine} {row} {check}"):
            parts.append(_describe_check(text.lower(), result))
    description = "; ".join(parts) or "no test"
    return description[0].upper() + description[1:]


def _describe_check(text, result):
    where = "CI" if result["run by"] == results.IN_CI else "long"
    if result["outcome"] == results.PASSED:
        return f"{text} ({where})"
    return f'**{result["outcome"]}**: "{text}" ({where})'


def table(recorded):
    lines = [f"| Model or feature | {' | '.join(ENGINES.values())} |", "|---|---|---|"]
    for row, title in TITLES.items():
        columns = [describe(recorded, engine, row) for engine in ENGINES]
        lines.append(f"| {title} | {' | '.join(columns)} |")
    return "\n".join(lines) + "\n"


def text_for(recorded):
    text, count = _TABLE.subn(table(recorded), PAGE.read_text())
    assert count == 1, f"{PAGE} has no matrix"
    return text


def publish(recorded):
    results.write(recorded)
    PAGE.write_text(text_for(recorded))


class Recorder(results.Outcomes):
    """For `--record-cells`. Cells that did not run keep their outcomes."""

    def pytest_sessionfinish(self):
        publish(results.with_outcomes(results.read(), self.by_cell))


def collect_targets():
    collected = results.Collected()
    status = pytest.main(["--collect-only", "-qq", str(ROOT / "tests")], plugins=[collected])
    assert status == pytest.ExitCode.OK
    return collected.targets()


if __name__ == "__main__":
    publish(results.with_cells(results.read(), collect_targets()))
