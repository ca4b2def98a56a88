"""What a snapshot depends on, and how to tell that it has changed."""

import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from llm_recover.contract.plugin import Service
from llm_recover.errors import UnusableSnapshotError
from llm_recover.gms.fingerprint import fingerprint
from llm_recover.snapshot.manifest import Folder

# A clone keeps the environment that it was captured in, so every variable counts but these.
# docs/snapshots.md lists them.
_IGNORED_VARIABLE = re.compile(
    r"(\w+_)?(POD_(NAME|IPS?|UID|INDEX)|NODE_(NAME|IP)|HOST_IP)|HOSTNAME|JOB_COMPLETION_INDEX"
    r"|(CUDA|NVIDIA)_VISIBLE_DEVICES|HOME|XDG_(CACHE_HOME|STATE_HOME|RUNTIME_DIR)"
    r"|HF_(HOME|HUB_CACHE)"
    r"|\w+_SERVICE_(HOST|PORT(_\w+)?)|\w+_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    r"|_|PWD|OLDPWD|SHLVL|SUDO_COMMAND|SSH_(CLIENT|CONNECTION|TTY|AUTH_SOCK)|XDG_SESSION_ID"
    r"|LLM_RECOVER(?!_CPU$)(_\w+)?"
)
_SERVICE_LINK = re.compile(r"\w+_PORT=(tcp|udp|sctp)://[\w.:\[\]]+")  # as Kubernetes sets them
_TRACE_ATTRIBUTES = "OTEL_RESOURCE_ATTRIBUTES"
_SECRET_WORDS = {"key", "apikey", "token", "secret", "password", "credentials", "auth"}
# How the names of facts begin. Manifests store the names, and messages quote them.
_VARIABLE = "the variable "
_FLAG = "the value of "
_CPU_FIELDS = ("model name", "flags", "CPU part", "Features")


def _digest(value: object) -> str:
    """Arguments and variables may be secrets, and `inspect` prints the manifest."""
    return fingerprint({"value": ascii(value)})[:16]


def _named_path(word: str) -> str | None:
    """The absolute path, if the word names a file or folder, as PATH or --flag=PATH."""
    _, _, value = word.rpartition("=")
    # Not Path.exists, which raises for a long JSON argument.
    return os.path.abspath(value) if os.path.exists(value) else None  # noqa: PTH100, PTH110


def _movable_folder(word: str, service: Service) -> Folder | None:
    path = _named_path(word)
    if path and service.hints_in_paths is not None and Path(path).is_dir():
        return Folder(word.rpartition("=")[2], path)
    return None


def _is_secret(name: str) -> bool:
    return not _SECRET_WORDS.isdisjoint(re.split(r"[-_]", name.lower()))


def _split_secrets(engine_arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words that are no secret, and the values of flags such as --api-key."""
    public: list[str] = []
    secrets: dict[str, list[str]] = {}
    secret_flag = None  # the flag that the next words are values of, if it is a secret one
    for word in engine_arguments:
        flag, equals, value = word.partition("=")
        if not word.startswith("--"):
            if secret_flag:
                secrets[secret_flag].append(word)
            else:
                public.append(word)
        elif not _is_secret(flag):
            public.append(word)
            secret_flag = None
        elif equals:
            secrets.setdefault(flag, []).append(value)
            secret_flag = None
        else:
            secrets.setdefault(flag, [])
            secret_flag = flag
    return public, secrets


def key_of(program: str, service: Service) -> str:
    """Equal for commands that start the same engine: also with another secret or model's folder."""
    installation = Path(shutil.which(program) or program).absolute().parent.resolve()
    public, _ = _split_secrets(service.engine_arguments)
    words: list[object] = []
    paths = []
    for word in public:
        if folder := _movable_folder(word, service):
            hints = [hint for hint in service.hints_in_paths or () if hint in folder.path.lower()]
            words.append([word.removesuffix(folder.name), hints])
        else:
            words.append(word)
            paths.append(_named_path(word))
    return _digest([str(installation), words, list(filter(None, paths))])


def movable_folders(service: Service) -> list[Folder]:
    """Those that the key leaves out, in the command's order."""
    public, _ = _split_secrets(service.engine_arguments)
    return [folder for word in public if (folder := _movable_folder(word, service))]


def facts(environment: Mapping[str, str], engine_arguments: Sequence[str]) -> dict[str, str]:
    """A digest of each thing, apart from the key, that must be the same at a restore."""
    if not any("otlp" in word for word in engine_arguments):  # then no trace carries them
        environment = {n: value for n, value in environment.items() if n != _TRACE_ATTRIBUTES}
    variables = {
        _VARIABLE + ascii(name)[1:-1]: _digest(value)  # escaped, without the quotes
        for name, value in environment.items()
        if not (_IGNORED_VARIABLE.fullmatch(name) or _SERVICE_LINK.fullmatch(f"{name}={value}"))
    }
    _, secrets = _split_secrets(engine_arguments)
    flags = {_FLAG + flag: _digest(values) for flag, values in secrets.items()}
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    cpu = [line for line in first_cpu if line.startswith(_CPU_FIELDS)]
    return {"the CPU": _digest([platform.machine(), cpu]), **variables, **flags}


def differing(captured: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*captured, *now} if captured.get(name) != now.get(name))


def is_users_value(fact: str) -> bool:
    """Whether it is a variable or a flag, which may hold a secret, or a fact of the machine."""
    return fact.startswith((_VARIABLE, _FLAG))


def require_same_secrets(captured: Mapping[str, str], environment: Mapping[str, str]) -> None:
    """Compare only the secrets that both have. This is for commands that run outside a replica."""
    for name, value in environment.items():
        if _is_secret(name) and captured.get(_VARIABLE + name) not in (None, _digest(value)):
            raise UnusableSnapshotError(f"it holds another value of {name}")
