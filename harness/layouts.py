"""The ways to divide a model between processes on one host, as each engine's flags."""

from dataclasses import dataclass

from harness.checkpoints import write_llama, write_moe
from harness.engines import SGLANG, VLLM, EngineKind, cpu_environment


@dataclass(frozen=True)
class Layout:
    kind: EngineKind
    name: str
    flags: str
    has_experts: bool = False
    caches: int = 1  # one for each data-parallel rank
    copies: int = 1  # of the model, which step on their own
    others: tuple[str, ...] = ()  # the titles of processes that a single rank does not have

    def __str__(self):
        return f"{self.kind.name}-{self.name}"

    @property
    def all_flags(self):
        return *self.kind.cpu_flags, *self.kind.fault_flags, *self.flags.split()

    def write_model(self, directory):
        (write_moe if self.has_experts else write_llama)(directory)
        return directory

    def environment(self, **extra):
        cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if self.flags else {}
        env = cpu_environment(**cores, **self.kind.forking)
        del env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]  # vLLM refuses it with several API servers
        return env | {name: str(value) for name, value in extra.items()}

    def on_rank(self, rank):
        """Headers and fields that send a request to one data-parallel rank."""
        if self.kind is VLLM:
            return {"X-data-parallel-rank": str(rank)}, {}
        return {}, {"routed_dp_rank": rank}


_COORDINATOR = "DPCoordinator"
_CONTROLLER = "data_parallel_controller"

LAYOUTS = [
    Layout(VLLM, "dense-dp", "-dp 2", caches=2, copies=2, others=(_COORDINATOR, "APIServer_1")),
    Layout(
        VLLM,
        "expert-dp",
        "-dp 2 --enable-expert-parallel --api-server-count 1",
        has_experts=True,
        caches=2,
        others=(_COORDINATOR,),
    ),
    Layout(VLLM, "pipeline", "--pipeline-parallel-size 2"),
    Layout(SGLANG, "dense-dp", "--dp-size 2", caches=2, copies=2, others=(_CONTROLLER,)),
    Layout(
        SGLANG,
        "attention-dp",
        "--tp-size 2 --attn-dp-size 2",
        has_experts=True,
        caches=2,
        others=(_CONTROLLER,),
    ),
    Layout(SGLANG, "pipeline", "--pp-size 2", has_experts=True),
    Layout(SGLANG, "tokenizers", "--tokenizer-worker-num 2", others=("tokenizer_worker",)),
]
