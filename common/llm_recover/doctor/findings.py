"""What a check has found."""

from typing import Literal

from msgspec import Struct

from llm_recover.contract.plans import RUNGS, Rung


class Finding(Struct, frozen=True):
    check: str
    result: Literal["ok", "warning", "problem"]
    detail: str
    remedy: str = ""
    blocks: tuple[Rung, ...] = ()  # the rungs that cannot work because of it


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def problem(check: str, detail: str, remedy: str, blocks: tuple[Rung, ...] = RUNGS) -> Finding:
    return Finding(check, "problem", detail, remedy, blocks)


def warning(check: str, detail: str, remedy: str) -> Finding:
    """For what should be mended, but blocks no rung."""
    return Finding(check, "warning", detail, remedy)


def advise(check: str, detail: str, is_fine: bool, remedy: str) -> Finding:
    """The same detail, with or without a warning."""
    return ok(check, detail) if is_fine else warning(check, detail, remedy)


def from_error(check: str, error: Exception, blocks: tuple[Rung, ...] = RUNGS) -> Finding:
    """Our errors give the cause, and the remedy after a semicolon."""
    detail, _, remedy = str(error).partition("; ")
    return problem(check, detail, remedy, blocks)
