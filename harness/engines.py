"""The real engines, on a CPU: how to start them and how to ask them."""

import functools
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from huggingface_hub import snapshot_download

from harness.servers import ROOT, Replica, Server, environment, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # a push to the hub must not change a test
NAME = "test-model"
API_KEY = "test-key"
START_TIMEOUT = 600


@functools.cache
def model_path():
    patterns = ["*.json", "model.safetensors", "merges.txt"]
    files = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
    return Path(snapshot_download(MODEL, revision=REVISION, **files))


@dataclass(frozen=True)
class EngineKind:
    name: str
    switch: tuple[str, ...]  # turns recovery on
    cpu_flags: tuple[str, ...]
    context_flag: str
    batch_flag: str
    fault_flags: tuple[str, ...]
    worker_title: str
    lora_flags: tuple[str, ...]
    lora_routes: str  # their prefix
    lora_model: str  # how a request names an adapter
    abort_flags: tuple[str, ...] = ()  # turn on its route for aborting a request

    @property
    def supervisor(self):
        """Put before a command, this turns recovery on without importing the engine twice."""
        return ROOT / f".venv-{self.name}" / "bin" / "llm-recover", "serve", "--"

    @property
    def forking(self):
        """Variables for a quicker start, where it does not matter how processes are created."""
        return {"FORK_WORKERS": 1}

    def command(self, model, port, *flags, venv=None):
        program = (venv or ROOT / f".venv-{self.name}") / "bin" / self.name
        address = ["--host", "127.0.0.1", "--port", port, "--api-key", API_KEY]
        return [program, "serve", model, "--served-model-name", NAME, *address, *flags]

    def workers(self, pids):
        """The processes that hold the model, by rank."""
        return self.titled(self.worker_title, pids)

    @staticmethod
    def titled(wanted, pids):
        titled = sorted((" ".join(psutil.Process(pid).cmdline()), pid) for pid in pids)
        return [pid for title, pid in titled if wanted in title]


VLLM = EngineKind(
    "vllm",
    switch=("--plugin", "recover"),
    cpu_flags=(
        *("--dtype", "float32", "--enforce-eager", "--max-model-len", "1024"),
        *("--max-num-seqs", "8", "--kv-cache-memory-bytes", str(256 << 20)),
    ),
    context_flag="--max-model-len",
    batch_flag="--max-num-seqs",
    fault_flags=("--worker-extension-cls", "harness.vllm_faults.Faults"),
    worker_title="VLLM::Worker",
    lora_flags=("--enable-lora", "--max-lora-rank", "8"),
    lora_routes="/v1",
    lora_model="{}",
    abort_flags=("--enable-scale-out",),
)
SGLANG = EngineKind(
    "sglang",
    switch=("--enable-recover",),
    cpu_flags=(
        *("--dtype", "float32", "--device", "cpu", "--context-length", "1024"),
        *("--max-total-tokens", "5760", "--max-running-requests", "8", "--sleep-on-idle"),
        *("--disable-overlap-schedule", "--grammar-backend", "none", "--enable-metrics"),
    ),
    context_flag="--context-length",
    batch_flag="--max-running-requests",
    fault_flags=(),  # it finds harness.sglang_faults by its entry point
    worker_title="sglang::scheduler",
    lora_flags=(
        *("--enable-lora", "--max-lora-rank", "8", "--lora-backend", "torch_native"),
        *("--lora-target-modules", "q_proj", "k_proj", "v_proj", "--admin-api-key", API_KEY),
    ),
    lora_routes="",
    lora_model=NAME + ":{}",
)
ENGINES = {kind.name: kind for kind in [VLLM, SGLANG]}


def cpu_environment(**extra):
    return environment(
        LLM_RECOVER_CPU=1,
        VLLM_ALLOW_RUNTIME_LORA_UPDATING=1,
        OMP_NUM_THREADS=1,
        HF_HUB_OFFLINE=1,
        SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=0,  # it would add a second to every start
        **extra,
    )


def gpu_environment(engine, gpu, **extra):
    """For the simulated GPU."""
    if engine == "sglang":
        extra |= {
            "CUDA_HOME": next(ROOT.glob(".venv-sglang/lib/*/site-packages/nvidia/cu13")),
            "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": 1,
            "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
            "SGLANG_SKIP_P2P_CHECK": 1,  # its answer would be kept in the user's own cache
        }
    offline = {"NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1, "FLASHINFER_NO_DOWNLOAD": 1}
    offline["VLLM_HAS_FLASHINFER_CUBIN"] = 1  # or vLLM asks whether NVIDIA's server answers
    return environment(**gpu.env, **offline, OMP_NUM_THREADS=1, **extra)


class Client:
    """Mixed into a `Server`."""

    timeout = START_TIMEOUT

    @functools.cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {API_KEY}"}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=self.timeout, trust_env=False
        )

    def wait_until_up(self):
        def is_up():
            try:
                # SGLang listens before its own warm-up, and says so only at /health.
                return (
                    self.http.get("/v1/models").is_success and self.http.get("/health").is_success
                )
            except httpx.TransportError:
                return False

        self.wait_until(is_up, self.timeout, 0.25)
        return self

    def request(self, prompt, tokens, **extra):
        greedy = {"temperature": 0, "ignore_eos": True}
        return {"model": NAME, "prompt": prompt, "max_tokens": tokens, **greedy, **extra}

    def complete(self, prompt, tokens=16, **extra):
        request = self.request(prompt, tokens, **extra)
        response = self.http.post("/v1/completions", json=request)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def change_adapter(self, kind, verb, name, path=None):
        body = {"lora_name": name}
        if path:
            body["lora_path"] = str(path)
        response = self.http.post(f"{kind.lora_routes}/{verb}_lora_adapter", json=body)
        assert response.status_code == 200, response.text

    def first_token_time(self, prompt, **extra):
        request = self.request(prompt, 1, stream=True, **extra)
        with self.http.stream("POST", "/v1/completions", json=request) as response:
            lines = response.raise_for_status().iter_lines()
            event = next(lines)
            arrived = time.perf_counter()
            list(lines)
        assert json.loads(event.removeprefix("data: "))["choices"][0]["text"], event
        return arrived


class Stock(Client, Server):
    def __init__(self, kind, directory, *flags, model=None, env=None, via=(), port=None):
        port = port or free_port()
        command = [*via, *kind.command(model or model_path(), port, *flags)]
        super().__init__(command, directory, env or cpu_environment(), port)


class Protected(Client, Replica):
    expects_alerts = False

    def __init__(self, kind, directory, *flags, model=None, env=None, via=(), venv=None, **popen):
        port = free_port()
        command = kind.command(model or model_path(), port, *flags, venv=venv)
        self.command = command
        super().__init__([*via, *command], directory, env or cpu_environment(), port, **popen)

    def engines(self, state):
        """Fails at once instead of waiting for a shadow that cannot come."""
        if state == "parked" and not self.expects_alerts and (status := self.status()):
            assert not status.alerts, self.log[-8000:]
        return super().engines(state)


@dataclass(frozen=True)
class Region:
    """One line of /proc/PID/smaps. Sizes are in bytes."""

    start: int
    size: int
    permissions: str
    name: str
    pss: int
    anonymous: int


def regions(pid):
    pattern = r"^(\w+)-(\w+) (\S+) \S+ \S+ \S+ *([^\n]*)$.*?^Pss: +(\d+).*?^Anonymous: +(\d+)"
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    found = []
    for first, end, mode, name, pss, anon in re.findall(pattern, smaps, re.MULTILINE | re.DOTALL):
        start = int(first, 16)
        size = int(end, 16) - start
        found.append(Region(start, size, mode, name, int(pss) << 10, int(anon) << 10))
    return found


def weight_regions(pid):
    return [r for r in regions(pid) if "memfd:llm-recover " in r.name and r.permissions == "r--s"]


def kv_regions(pid):
    return [r for r in regions(pid) if "memfd:llm-recover " in r.name and r.permissions == "rw-s"]
