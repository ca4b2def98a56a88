"""Replaces a healthy primary without failing a request."""

import asyncio
import logging
from contextlib import suppress

from llm_recover.errors import RecoverError
from llm_recover.gateway.upstream import Switch
from llm_recover.supervisor.policy import Phase
from llm_recover.supervisor.replica import Replica

logger = logging.getLogger(__name__)


async def hand_over(replica: Replica, switch: Switch, needs_shadow: bool, timeout: float) -> None:
    """New requests wait, streams that cannot be resumed finish, and the others are sent again."""
    policy = replica.policy
    if replica.stopping or not switch.is_open:
        raise RecoverError("the replica is not serving, or another handover is under way")
    (primary,) = policy.in_phase(Phase.SERVING)

    def require_shadow() -> None:
        if needs_shadow and not policy.in_phase(Phase.PARKED):
            raise RecoverError("no shadow is parked; try again when `status` shows one")

    require_shadow()
    with switch.paused() as upstream:
        logger.info("handing over from %s once %d stream(s) have ended", primary, upstream.streams)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await upstream.until_no_stream()
        if not upstream.is_cut_off:  # or it has failed by itself
            if upstream.streams:
                raise RecoverError(
                    f"{upstream.streams} stream(s) were still open after {timeout:g} s, "
                    f"so {primary} serves on; raise --timeout"
                )
            require_shadow()
            policy.calm()
            upstream.is_retired = True
            replica.engines[primary].fail("planned", "an operator asked for a handover")
    await switch.until_open()
