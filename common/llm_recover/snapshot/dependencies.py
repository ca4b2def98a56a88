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
_OF_THE_POD = re.compile(
    r"HOSTNAME|POD_(NAME|IP|UID)|NODE_NAME|(CUDA|NVIDIA)_VISIBLE_DEVICES"
    r"|\w+_SERVICE_(HOST|PORT(_\w+)?)|\w+_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    r"|_|PWD|OLDPWD|SHLVL|SUDO_COMMAND|SSH_(CLIENT|CONNECTION|TTY|AUTH_SOCK)|XDG_SESSION_ID"
    r"|LLM_RECOVER(?!_CPU$)(_\w+)?"
)
_SERVICE_LINK = re.compile(r"\w+_PORT=(tcp|udp|sctp)://[\w.:\[\]]+")
_SECRET_WORDS = {"key", "apikey", "token", "secret", "password", "credentials", "auth"}
_VARIABLE, _FLAG = "the variable ", "the value of "
_CPU_FIELDS = ("model name", "flags", "CPU part", "Features")


def _digest(value: object) -> str:
    """Arguments and variables may be secrets, and `inspect` prints the manifest."""
    return fingerprint({"value": ascii(value)})[:16]


def _named_paths(words: Sequence[str]) -> dict[str, Path]:
    values = {word: word.rpartition("=")[2] for word in words}
    # Not Path.exists, which raises for a long JSON argument.
    return {w: Path(v).absolute() for w, v in values.items() if os.path.exists(v)}  # noqa: PTH110


def _is_secret(name: str) -> bool:
    return not _SECRET_WORDS.isdisjoint(re.split(r"[-_]", name.lower()))


def _split_secrets(engine_arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words that are no secret, and the values of flags such as --api-key."""
    public: list[str] = []
    secrets: dict[str, list[str]] = {}
    values = public
    for word in engine_arguments:
        flag, equals, value = word.partition("=")
        if not word.startswith("--"):
            values.append(word)
        elif _is_secret(flag):
            secrets.setdefault(flag, []).extend([value] if equals else [])
            values = public if equals else secrets[flag]
        else:
            values = public
            public.append(word)
    return public, secrets


def key_of(program: str, engine_arguments: Sequence[str]) -> str:
    """Equal for commands that start the same engine, so also after a secret is replaced."""
    installation = Path(shutil.which(program) or program).absolute().parent
    paths = [str(path) for path in _named_paths(engine_arguments).values()]
    return _digest([str(installation), _split_secrets(engine_arguments)[0], paths])


def facts(environment: Mapping[str, str], engine_arguments: Sequence[str]) -> dict[str, str]:
    variables = {
        _VARIABLE + ascii(name)[1:-1]: _digest(value)
        for name, value in environment.items()
        if not (_OF_THE_POD.fullmatch(name) or _SERVICE_LINK.fullmatch(f"{name}={value}"))
    }
    secrets = _split_secrets(engine_arguments)[1]
    flags = {_FLAG + flag: _digest(values) for flag, values in secrets.items()}
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    cpu = [line for line in first_cpu if line.startswith(_CPU_FIELDS)]
    return {"the CPU": _digest([platform.machine(), cpu]), **variables, **flags}


def differing(captured: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*captured, *now} if captured.get(name) != now.get(name))


def is_users_value(fact: str) -> bool:
    """Any of these may be a secret, whatever its name. The other facts are the machine's."""
    return fact.startswith((_VARIABLE, _FLAG))


def require_same_secrets(captured: Mapping[str, str], environment: Mapping[str, str]) -> None:
    """As far as a command can tell that does not run in the replica's whole environment."""
    for name, value in environment.items():
        if _is_secret(name) and captured.get(_VARIABLE + name) not in (None, _digest(value)):
            raise UnusableSnapshotError(f"it holds another value of {name}")


def _stamp(path: str) -> str:
    """What survives a copy of a container image to another host."""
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
    """CRIU maps these again by their paths."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text(errors="replace") for pid in pids)
    return set(re.findall(r"^\S+ ...p \S+ \S+ \S+ +(/.*)(?<! \(deleted\))$", maps, re.MULTILINE))
