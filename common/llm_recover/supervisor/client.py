"""Talks to a running replica."""

from contextlib import closing
from pathlib import Path

from llm_recover import unix
from llm_recover.engine import control
from llm_recover.errors import ProtocolError, RecoverError, UsageError
from llm_recover.supervisor import run_dir
from llm_recover.wire import Channel, Message

_TIMEOUT_SECONDS = 10


class NotRunningError(RecoverError):
    pass


def get_status(directory: Path) -> control.Status:
    return _ask(directory, control.GetStatus(), _TIMEOUT_SECONDS)


def fail_over(directory: Path, timeout: float) -> control.Status:
    """Returns once another engine serves, which the replica's own deadlines bound."""
    return _ask(directory, control.FailOver(timeout), None)


def running_replicas() -> dict[Path, control.Status]:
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


def _ask(directory: Path, request: Message, timeout: float | None) -> control.Status:
    try:
        sock = unix.connect(directory / run_dir.CONTROL_SOCKET, _TIMEOUT_SECONDS)
        sock.settimeout(timeout)
        with closing(Channel(sock, control.CLIENT)) as channel:
            channel.send(request)
            reply = channel.receive()
    except (FileNotFoundError, NotADirectoryError, ConnectionError) as error:
        raise NotRunningError(f"no replica is running in {directory}") from error
    except OSError as error:
        raise RecoverError(f"cannot ask the replica in {directory}: {error}") from error
    if isinstance(reply, control.Refused):
        raise RecoverError(reply.reason)
    if not isinstance(reply, control.Status):
        raise ProtocolError(f"expected a status, not {reply}")
    return reply
