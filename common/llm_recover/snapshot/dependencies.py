"""What a snapshot depends on, and how to tell that it has changed."""

import os
import platform
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from llm_recover.contract.plans import RankPlan
from llm_recover.errors import UnusableSnapshotError
from llm_recover.gms.fingerprint import changed_files, fingerprint

# A clone keeps the environment that it was captured in, so every variable counts but these.
# docs/snapshots.md lists them.
_IGNORED_VARIABLE = re.compile(
    r"HOSTNAME|POD_(NAME|IP|UID)|NODE_NAME|(CUDA|NVIDIA)_VISIBLE_DEVICES"
    r"|\w+_SERVICE_(HOST|PORT(_\w+)?)|\w+_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    r"|_|PWD|OLDPWD|SHLVL|SUDO_COMMAND|SSH_(CLIENT|CONNECTION|TTY|AUTH_SOCK)|XDG_SESSION_ID"
    r"|LLM_RECOVER(?!_CPU$)(_\w+)?"
)
_SERVICE_LINK = re.compile(r"\w+_PORT=(tcp|udp|sctp)://[\w.:\[\]]+")  # as Kubernetes sets them
_SECRET_WORDS = {"key", "apikey", "token", "secret", "password", "credentials", "auth"}
# How the names of facts begin. Manifests store the names, and messages quote them.
_VARIABLE = "the variable "
_FLAG = "the value of "
_CPU_FIELDS = ("model name", "flags", "CPU part", "Features")
# A line of /proc/PID/maps for a private mapping of a file that still exists.
_MAPPED_FILE = re.compile(r"^\S+ ...p \S+ \S+ \S+ +(/.*)(?<! \(deleted\))$", re.MULTILINE)


def _digest(value: object) -> str:
    """Arguments and variables may be secrets, and `inspect` prints the manifest."""
    return fingerprint({"value": ascii(value)})[:16]


def _named_paths(words: Sequence[str]) -> dict[str, Path]:
    """The absolute path for each word that names a file or folder, as PATH or --flag=PATH."""
    paths = {}
    for word in words:
        _, _, value = word.rpartition("=")
        # Not Path.exists, which raises for a long JSON argument.
        if os.path.exists(value):  # noqa: PTH110
            paths[word] = Path(value).absolute()
    return paths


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


def key_of(program: str, engine_arguments: Sequence[str]) -> str:
    """Equal for commands that start the same engine, so also after a secret is replaced."""
    installation = Path(shutil.which(program) or program).absolute().parent
    paths = [str(path) for path in _named_paths(engine_arguments).values()]
    public, _ = _split_secrets(engine_arguments)
    return _digest([str(installation), public, paths])


def facts(environment: Mapping[str, str], engine_arguments: Sequence[str]) -> dict[str, str]:
    """A digest of each thing, apart from the key, that must be the same at a restore."""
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


def _stamp(path: str) -> str:
    """Size and modification time, which survive a copy of a container image to another host."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of modules is slow)
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"


def stamps(paths: Iterable[str]) -> dict[str, str]:
    return {path: _stamp(path) for path in sorted(set(paths))}


def require_unchanged(recorded: Mapping[str, str]) -> None:
    for path, stamp in recorded.items():
        if _stamp(path) != stamp:
            raise UnusableSnapshotError(f"{path} has changed since its capture")


def require_same_weights(plans: Sequence[RankPlan]) -> None:
    for plan in plans:
        if not plan.weights.files:
            raise UnusableSnapshotError("its load format does not tell whether the model changed")
        if changed := changed_files(plan.weights.files):
            raise UnusableSnapshotError(f"{changed[0]} has changed since its capture")


def mapped_files(pids: Sequence[int]) -> set[str]:
    """The files that the processes map privately. CRIU maps these again by their paths."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text(errors="replace") for pid in pids)
    return set(_MAPPED_FILE.findall(maps))
