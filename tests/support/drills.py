"""Runs `llm-recover drill` as an operator does."""

import json
from types import SimpleNamespace

from harness.servers import BIN, run


def drill(command, env, *options, kills=1, program=BIN / "llm-recover"):
    """Its JSON report, with its standard error as `log`."""
    words = program, "drill", "--json", "--kills", kills, *options, "--", *command
    done = run(*words, env=env, timeout=3000)
    assert done.stdout, done.stderr
    report = SimpleNamespace(**json.loads(done.stdout), log=done.stderr)
    assert done.returncode == (0 if report.passed else 1), done.stderr
    return report


def assert_passed(report, kills=1, path="shadow"):
    assert (report.passed, report.problems) == (True, []), (report.problems, report.log)
    assert (report.wrong_answers, report.failed_requests, report.left_behind) == (0, 0, [])
    assert [recovery["path"] for recovery in report.recoveries] == [path] * kills
    assert len(report.pause_seconds) == kills
    assert min(report.restart_seconds, *report.pause_seconds, report.compared_tokens) > 0
    assert report.long_prompt_first_token_seconds > 0
    assert report.resumed_streams >= kills
