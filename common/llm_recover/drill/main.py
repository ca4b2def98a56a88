"""A drill from its command line to its report. However it ends, it leaves nothing."""

import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from llm_recover.drill.command import prepare
from llm_recover.drill.protected import ProtectedDrill
from llm_recover.drill.report import DrillReport
from llm_recover.drill.stock import StockDrill
from llm_recover.errors import RecoverError, UsageError
from llm_recover.servers.activities import plain_console
from llm_recover.servers.leftovers import Leftovers
from llm_recover.system.console import printable

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_drill(
    words: Sequence[str],
    serve_flags: Mapping[str, str],
    drill_flags: Mapping[str, str],
    kills: int,
) -> DrillReport:
    report = DrillReport()
    console = plain_console(stderr=True)
    for signum in _ENDING_SIGNALS:
        if signal.getsignal(signum) is not signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(signum, _exit_with_cleanup)
    with ExitStack() as cleanup:
        # A short name, since engines put sockets there.
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="drill")))
        command = prepare(words, serve_flags, drill_flags, scratch)
        leftovers = Leftovers(scratch)
        cleanup.callback(leftovers.sweep)
        directory = scratch / "replica"
        directory.mkdir(mode=0o700)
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


def _exit_with_cleanup(signum: int, _frame: object) -> None:
    for other in _ENDING_SIGNALS:  # a second Ctrl-C must not cut the cleaning short
        signal.signal(other, signal.SIG_IGN)
    raise SystemExit(128 + signum)
