"""What a drill found, for people and for programs. What it did not get to is None."""

import msgspec

from llm_recover.contract.status import Recovery
from llm_recover.system.console import printable
from llm_recover.system.units import format_bytes

_SHOWN_PROBLEMS = 10


class DrillReport(msgspec.Struct):
    passed: bool = False
    problems: list[str] = []
    restart_seconds: float | None = None
    pause_seconds: list[float] = []
    long_prompt_tokens: int | None = None
    long_prompt_first_token_seconds: float | None = None  # from the stock engine, uncached
    recoveries: list[Recovery] = []
    requests: int = 0
    resumed_streams: int = 0
    failed_requests: int = 0
    wrong_answers: int = 0
    near_ties: int = 0
    compared_tokens: int = 0
    tolerance: float | None = None  # None without log-probabilities, when the text must be equal
    shadow_device_bytes: int | None = None  # on the GPU where it holds most
    shadow_host_bytes: int | None = None
    stock_kv_tokens: int | None = None
    kv_tokens_given_up: int | None = None
    loader_reason: str | None = None
    left_behind: list[str] | None = None


def print_json(report: DrillReport) -> None:
    print(msgspec.json.encode(report).decode())


def print_summary(report: DrillReport) -> None:
    rows = {
        "A stock restart": _seconds(report.restart_seconds),
        "Prefilling the long prompt": _long_prompt(report),
        "The pause at each kill": ", ".join(map(_seconds, report.pause_seconds)),
        "KV tokens kept": ", ".join(map(_kept, report.recoveries)),
        "Recovered by": ", ".join(recovery.path for recovery in report.recoveries),
        "Requests": _requests(report),
        "Compared with stock": _comparison(report),
        "A shadow's device memory": _bytes(report.shadow_device_bytes),
        "A shadow's host memory": _bytes(report.shadow_host_bytes),
        "KV tokens given up": _kv_tokens(report),
        "Left behind": _left_behind(report.left_behind),
    }
    if report.loader_reason:
        rows["Shadows run the loader"] = report.loader_reason
    for name, value in rows.items():
        print(f"{name + ':':28}{printable(value or 'not measured')}")
    print("\nThe drill passed." if report.passed else "\nThe drill FAILED:")
    for problem in report.problems[:_SHOWN_PROBLEMS]:
        print(f"- {printable(problem)}")
    if unshown := report.problems[_SHOWN_PROBLEMS:]:
        print(f"- and {len(unshown)} more")


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.2f} s"


def _bytes(size: int | None) -> str:
    return "" if size is None else format_bytes(size)


def _long_prompt(report: DrillReport) -> str:
    seconds = _seconds(report.long_prompt_first_token_seconds)
    if report.long_prompt_tokens is None:
        return seconds
    return f"{seconds}, for {report.long_prompt_tokens:,} tokens"


def _kept(recovery: Recovery) -> str:
    if recovery.kept_tokens:
        return f"{recovery.kept_tokens:,}"
    return f"none ({recovery.why_none_kept})"


def _left_behind(things: list[str] | None) -> str:
    if things is None:
        return ""
    return ", ".join(things) or "nothing"


def _requests(report: DrillReport) -> str:
    return (
        f"{report.requests}, of which {report.resumed_streams} resumed, "
        f"{report.failed_requests} failed and {report.wrong_answers} wrong"
    )


def _comparison(report: DrillReport) -> str:
    if not report.requests:
        return ""
    if report.tolerance is None:
        return "the exact text, since the server gives no log-probabilities"
    return (
        f"{report.compared_tokens} tokens, to within {report.tolerance:.3g}; "
        f"{report.near_ties} answers parted at a near tie"
    )


def _kv_tokens(report: DrillReport) -> str:
    given_up = report.kv_tokens_given_up
    stock = report.stock_kv_tokens
    if given_up is None or not stock:
        return ""
    return f"{given_up:,} of {stock:,} ({given_up / stock:.1%})"
