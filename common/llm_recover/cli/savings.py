"""What a replay of failures has found, for people."""

from llm_recover.savings.replay import Savings
from llm_recover.system.console import print_table


def print_savings(found: Savings) -> None:
    print(f"{found.failures:,} failures lost {found.lost_gpu_hours:,.2f} GPU-hours.")
    share = found.reclaimed_gpu_hours / found.lost_gpu_hours if found.lost_gpu_hours else 0
    print(
        f"With a pause of {found.pause_seconds:g} s, shadows reclaim "
        f"{found.reclaimed_gpu_hours:,.2f} ({share:.1%})."
    )
    if found.early_failures:
        print(
            f"{found.early_failures:,} came before the next shadow would have been ready, which "
            f"leaves {found.reclaimed_gpu_hours_with_early_failures:,.2f}."
        )
    _print_cost(found)
    if found.by_kind:
        print()
        rows = [
            [kind, of.failures, f"{of.lost_gpu_hours:,.2f}", f"{of.reclaimed_gpu_hours:,.2f}"]
            for kind, of in found.by_kind.items()
        ]
        print_table(["kind", "failures", "lost", "reclaimed"], rows)


def _print_cost(found: Savings) -> None:
    if not found.days:
        print("For what shadows cost, give the trace times, or pass --days.")
        return
    given_up = f"Giving up {found.kv_share:.1%} of the KV cache for {found.days:,.1f} days"
    if found.kv_cost_gpu_hours is not None:
        print(
            f"{given_up} costs at most {found.kv_cost_gpu_hours:,.2f} GPU-hours, "
            f"for a net of {found.net_gpu_hours:+,.2f}."
        )
    elif found.break_even_fleet_gpus is not None:
        print(
            f"{given_up} costs no more than that in a fleet of up to "
            f"{found.break_even_fleet_gpus:,.1f} GPUs; --fleet-gpus gives the net for yours."
        )
