"""A drill from its command line to its verdict. However it ends, it leaves nothing."""

import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from llm_recover.drill.command import prepare
from llm_recover.drill.protected import ProtectedDrill
from llm_recover.drill.report import Report
from llm_recover.drill.stock import StockDrill
from llm_recover.errors import RecoverError, UsageError
from llm_recover.servers.leftovers import Leftovers
from llm_recover.servers.progress import plain_console
from llm_recover.system.console import printable

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_drill(
    words: Sequence[str],
    commands_flags: Mapping[str, str],
    own_flags: Mapping[str, str],
    kills: int,
) -> Report:
    report, console = Report(), plain_console(stderr=True)
    for signum in _ENDING_SIGNALS:
        if signal.getsignal(signum) is not signal.SIG_IGN:  # nohup
            signal.signal(signum, _unwind)
    with ExitStack() as cleanup:
        # A short name, since engines put sockets there.
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="drill")))
        command = prepare(words, commands_flags, own_flags, scratch)
        leftovers = Leftovers(scratch)
        cleanup.callback(leftovers.sweep)
        (directory := scratch / "replica").mkdir(mode=0o700)
        try:
            reference = StockDrill(command, scratch / "stock", leftovers, report, console).run()
            ProtectedDrill(command, reference, directory, leftovers, report, console).run(kills)
        except UsageError:
            raise
        except RecoverError as error:
            headline, *details = str(error).splitlines()
            report.problems.append(headline)
            console.print("\n".join(map(printable, [headline, *details])))
    report.passed = not report.problems
    return report


def _unwind(signum: int, _frame: object) -> None:
    for other in _ENDING_SIGNALS:  # a second Ctrl-C must not cut the cleaning short
        signal.signal(other, signal.SIG_IGN)
    raise SystemExit(128 + signum)
