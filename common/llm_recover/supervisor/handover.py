"""Replaces a healthy primary without failing a request."""

import logging

from llm_recover.errors import RecoverError
from llm_recover.gateway.upstream import Upstream
from llm_recover.policy import Phase
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.replica import Replica
from llm_recover.system.waiting import ends_within

logger = logging.getLogger(__name__)


async def hand_over(replica: Replica, timeout: float) -> None:
    """New requests wait, those that need this engine finish, and the others are sent again."""
    switch = replica.gateway.switch
    if replica.is_stopping or not switch.is_open:
        raise RecoverError("the replica is not serving, or another handover is under way")
    (primary,) = replica.roster.in_phase(Phase.SERVING)

    await require_successor(replica, replica.policy.successor())
    if not switch.is_open or replica.roster.phase_of(primary) is not Phase.SERVING:
        raise RecoverError(f"{primary} has failed, or another handover is under way")
    theirs = replica.followers.paused(replica.policy.successor(), timeout)
    with switch.paused() as upstream, theirs as pauses:
        awaited = upstream.dependants
        logger.info("handing over from %s once %d request(s) have ended", primary, awaited)
        await until_replaceable(upstream, timeout)
        await pauses.of_all()
        if not upstream.is_cut_off:
            await require_successor(replica, replica.policy.successor())
        if not upstream.is_cut_off:  # or it has failed by itself
            replica.engines[primary].fail("planned", "an operator asked for a handover")
    await switch.until_open()


async def until_replaceable(paused: Upstream, timeout: float) -> None:
    await ends_within(timeout, paused.until_no_dependant())
    if paused.dependants and not paused.is_cut_off:
        raise RecoverError(
            f"{paused.dependants} request(s) were still open after {timeout:g} s, "
            "so the primary serves on; raise --timeout"
        )


async def require_successor(host: Host, name: str | None) -> None:
    """Raises unless the next engine will have all that this host's clients have given."""
    shadow = host.engines.get(name) if name else None
    if shadow:
        await host.client_state.give_to(shadow, with_settings=True)
    if name and (shadow is None or shadow.is_dead):
        raise RecoverError(f"{name} has failed; try again when `status` shows a shadow")
    if lacking := host.client_state.lacking(shadow):
        raise RecoverError(f"the next engine would lack {', '.join(lacking)}")
