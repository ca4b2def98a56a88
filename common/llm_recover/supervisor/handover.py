"""Replaces a healthy primary without failing a request."""

import asyncio
import logging
from contextlib import suppress

from llm_recover.errors import RecoverError
from llm_recover.gateway.upstream import Switch
from llm_recover.policy.rules import Phase
from llm_recover.supervisor.replica import Replica

logger = logging.getLogger(__name__)


async def hand_over(replica: Replica, switch: Switch, needs_shadow: bool, timeout: float) -> None:
    """New requests wait, streams that cannot be resumed finish, and the others are sent again."""
    policy = replica.policy
    if replica.stopping or not switch.is_open:
        raise RecoverError("the replica is not serving, or another handover is under way")
    (primary,) = policy.in_phase(Phase.SERVING)

    await _require_successor(replica, needs_shadow)
    if not switch.is_open or policy.in_phase(Phase.SERVING) != [primary]:
        raise RecoverError(f"{primary} has failed, or another handover is under way")
    with switch.paused() as upstream:
        logger.info("handing over from %s once %d stream(s) have ended", primary, upstream.streams)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await upstream.until_no_stream()
        if upstream.streams and not upstream.is_cut_off:
            raise RecoverError(
                f"{upstream.streams} stream(s) were still open after {timeout:g} s, "
                f"so {primary} serves on; raise --timeout"
            )
        if not upstream.is_cut_off:
            await _require_successor(replica, needs_shadow)
        if not upstream.is_cut_off:  # or it has failed by itself
            policy.calm()
            upstream.is_retired = True
            replica.engines[primary].fail("planned", "an operator asked for a handover")
    await switch.until_open()


async def _require_successor(replica: Replica, needs_shadow: bool) -> None:
    """Raises unless the next engine will have all that clients have given this one."""
    lacking = [*replica.settings.unrepeatable, *map(_adapter, replica.adapters.unpinned)]
    if parked := replica.policy.in_phase(Phase.PARKED):
        shadow = replica.engines[parked[0]]  # the one that the policy promotes
        await replica.adapters.give_to(shadow)
        await replica.settings.give_to(shadow)
        if shadow.is_dead:
            raise RecoverError(f"{shadow.id} has failed; try again when `status` shows a shadow")
        lacking += [*shadow.missing_settings.values(), *map(_adapter, shadow.missing_adapters)]
    elif needs_shadow:
        raise RecoverError("no shadow is parked; try again when `status` shows one")
    if lacking:
        raise RecoverError(f"the next engine would lack {', '.join(dict.fromkeys(lacking))}")


def _adapter(name: str) -> str:
    return f"the LoRA adapter {name!r}"
