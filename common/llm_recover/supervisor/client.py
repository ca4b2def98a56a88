"""Talks to a running replica."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from llm_recover.contract import control
from llm_recover.contract.status import Status
from llm_recover.errors import ProtocolError, RecoverError, UsageError
from llm_recover.supervisor.state import run_dir
from llm_recover.system import unix
from llm_recover.system.wire import Channel, Message

_TIMEOUT_SECONDS = 10


class NotRunningError(RecoverError):
    pass


def get_status(directory: Path) -> Status:
    return _ask(directory, control.GetStatus(), _TIMEOUT_SECONDS)


def fail_over(directory: Path, timeout: float) -> Status:
    """Returns once another engine serves, which the replica's own deadlines bound."""
    return _ask(directory, control.FailOver(timeout), None)


def reload(directory: Path, request: control.Reload, show: Callable[[str], None]) -> Status:
    """`show` gets its progress. It returns once the new command's engine has answered."""
    if get_status(directory).versions is None:
        raise RecoverError(
            "this replica runs an earlier llm-recover, which has no `reload`; restart it once"
        )
    return _ask(directory, request, None, show)


def running_replicas() -> dict[Path, Status]:
    """This user's, by directory."""
    running = {}
    for directory in run_dir.registered():
        try:
            running[directory.resolve()] = get_status(directory)
        except NotRunningError:
            continue
    return running


def only_replica() -> Path:
    running = running_replicas()
    if not running:
        raise NotRunningError("no replica of this user is running; for another's, pass --dir")
    if len(running) > 1:
        choices = "".join(f"\n  --dir {path}  ({s.address})" for path, s in running.items())
        raise UsageError(f"{len(running)} replicas are running; choose one:{choices}")
    return next(iter(running))


def _ask(
    directory: Path, request: Message, timeout: float | None, show: Callable[[str], None] = print
) -> Status:
    try:
        sock = unix.connect(directory / run_dir.CONTROL_SOCKET, _TIMEOUT_SECONDS)
        sock.settimeout(timeout)
        with closing(Channel(sock, control.CLIENT)) as channel:
            channel.send(request)
            while isinstance(reply := channel.receive(), control.Progress):
                show(reply.text)
    except (FileNotFoundError, NotADirectoryError, ConnectionError) as error:
        raise NotRunningError(f"no replica is running in {directory}") from error
    except OSError as error:
        raise RecoverError(f"cannot ask the replica in {directory}: {error}") from error
    if isinstance(reply, control.Refused):
        raise RecoverError(reply.reason)
    if not isinstance(reply, Status):
        raise ProtocolError(f"expected a status, not {reply}")
    return reply
