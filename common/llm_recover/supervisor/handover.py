"""Replaces a healthy primary without failing a request."""

import logging

from llm_recover.errors import RecoverError
from llm_recover.policy import Phase
from llm_recover.supervisor.replica import Replica
from llm_recover.system.waiting import ends_within

logger = logging.getLogger(__name__)


async def hand_over(replica: Replica, timeout: float) -> None:
    """New requests wait, those that need this engine finish, and the others are sent again."""
    switch = replica.gateway.switch
    if replica.is_stopping or not switch.is_open:
        raise RecoverError("the replica is not serving, or another handover is under way")
    (primary,) = replica.roster.in_phase(Phase.SERVING)

    await _require_successor(replica)
    if not switch.is_open or replica.roster.phase_of(primary) is not Phase.SERVING:
        raise RecoverError(f"{primary} has failed, or another handover is under way")
    with switch.paused() as upstream:
        awaited = upstream.dependants
        logger.info("handing over from %s once %d request(s) have ended", primary, awaited)
        await ends_within(timeout, upstream.until_no_dependant())
        if upstream.dependants and not upstream.is_cut_off:
            raise RecoverError(
                f"{upstream.dependants} request(s) were still open after {timeout:g} s, "
                f"so {primary} serves on; raise --timeout"
            )
        if not upstream.is_cut_off:
            await _require_successor(replica)
        if not upstream.is_cut_off:  # or it has failed by itself
            replica.engines[primary].fail("planned", "an operator asked for a handover")
    await switch.until_open()


async def _require_successor(replica: Replica) -> None:
    """Raises unless the next engine will have all that clients have given this one."""
    name = replica.policy.successor()
    shadow = replica.engines[name] if name else None
    if shadow:
        await replica.client_state.give_to(shadow, with_settings=True)
        if shadow.is_dead:
            raise RecoverError(f"{shadow.id} has failed; try again when `status` shows a shadow")
    if lacking := replica.client_state.lacking(shadow):
        raise RecoverError(f"the next engine would lack {', '.join(lacking)}")
