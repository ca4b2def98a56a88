"""Runs the checks one after another. It never touches the GPU, so no hang there can stop it."""

import argparse
import signal
import sys
import time
from pathlib import Path

from gpu_kit.checks import KitCheck, all_checks
from gpu_kit.report import KitReport, Outcome
from gpu_kit.running import run_check
from small_engine.settings import SettingsError, parse_size

# A run ends within 8 minutes. The rest is for the kit's start, and for ending the last check.
_TOTAL_SECONDS = 455
_SHORTEST_DEADLINE_SECONDS = 5


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    checks = all_checks(args.kit, args.model, args.sizes)
    names = dict.fromkeys(check.name for check in checks)
    if unknown := [name for name in args.only or [] if name not in names]:
        parser.error(f"there is no check {unknown[0]!r}; choose from {', '.join(names)}")
    if args.only:
        checks = [check for check in checks if check.name in args.only]
    revision = (args.kit / "revision").read_text().strip()
    report = KitReport(args.output, revision, checks)
    try:
        report.write()
    except OSError as error:
        parser.error(f"cannot write {args.output}: {error.strerror}")
    _exit_on_signals()
    _run_all(checks, report, args.patience)
    print(f"{'Passed' if report.passed else 'FAILED'}. The report is {args.output}.")
    return 0 if report.passed else 1


def _run_all(checks: list[KitCheck], report: KitReport, patience: float) -> None:
    end = time.monotonic() + _TOTAL_SECONDS * patience
    for check in checks:
        left = end - time.monotonic()
        if left < _SHORTEST_DEADLINE_SECONDS:
            outcome = Outcome("not run", reason="earlier checks took all the time")
        else:
            outcome = run_check(check, min(check.seconds * patience, left))
        report.add(check, outcome)
        print(f"{check.title:24}{outcome.status:14}{outcome.seconds:5.0f} s", flush=True)
        if outcome.reason:
            print(f"    {outcome.reason}", flush=True)


def _exit_on_signals() -> None:
    """Only the first signal counts: a second must not interrupt the killing of a check."""
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def exit_with_cleanup(signum: int, _frame: object) -> None:
        for other in signals:
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + signum)

    for signum in signals:
        signal.signal(signum, exit_with_cleanup)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python3 gpu-kit",
        description="KitCheck and measure recovery on this machine's first GPU.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("kit", type=Path, help=argparse.SUPPRESS)
    add("--output", type=Path, default="gpu-kit-report.json", help="the report's file")
    add("--only", type=_words, metavar="CHECK,...", help="run only these checks")
    add("--sizes", type=_sizes, default="1GiB,16GiB,60GiB", help="to take the times at")
    add("--model", default="seeded:4GiB", help="the small engine's model")
    add("--patience", type=_factor, default=1.0, metavar="FACTOR", help="stretches every deadline")
    return parser


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def _sizes(text: str) -> list[str]:
    try:
        for size in _words(text):
            parse_size(size)
    except SettingsError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return _words(text)


def _factor(text: str) -> float:
    if not 0 < float(text) <= 1000:
        raise argparse.ArgumentTypeError("it must be above 0, and 1000 at most")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
