"""Passes on to the operator what the policy has to say."""

import logging
from collections.abc import Mapping

from llm_recover.policy import actions
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.supervisor.state.recoveries import Recoveries

logger = logging.getLogger(__name__)


def publish(
    notice: actions.Notice,
    engines: Mapping[str, EngineHandle],
    alerts: Alerts,
    recoveries: Recoveries,
) -> None:
    match notice:
        case actions.ReportFailure(engine, reason):
            logger.error("%s failed: %s", engine, reason.rstrip())
            if engine in engines:
                engines[engine].failure = reason
        case actions.BlameDevice(reason):
            logger.error("the weights and all engines are discarded: %s", reason)
            recoveries.blame("device", reason)
        case actions.Warn(text):
            logger.warning("%s", text)
        case actions.RaiseAlert(subject, text, retry_seconds):
            alerts.set(subject, text, retry_seconds)
        case actions.ClearAlert(subject):
            alerts.clear(subject)
