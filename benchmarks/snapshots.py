"""The part of the failover benchmark that measures recovery by snapshot."""

import time
from contextlib import closing
from statistics import median

from benchmarks import restores
from benchmarks.timing import first_token, say, settle
from harness.checkpoints import write_llama
from harness.engines import Protected, cpu_environment
from harness.snapshots import snapshot_variables
from llm_recover.snapshot.store import Snapshot
from llm_recover.system.units import format_bytes

# SmolLM2's depth with a tenth of its parameters, and room for a tenth of the KV bytes.
TENTH = {"layers": 30, "hidden": 128, "intermediate": 450}
TENTH_OF_KV = {
    "vllm": ("--kv-cache-memory-bytes", str((256 << 20) // 10), "--max-model-len", "512"),
    "sglang": ("--max-total-tokens", "864"),
}


def environment(directory):
    return cpu_environment(**snapshot_variables(directory / "snapshots"))


def start(kind, directory, *flags, model=None):
    flags = *kind.cpu_flags, *kind.fault_flags, "--recover-shadows", "0", *flags
    env = environment(directory)
    return Protected(kind, directory, *flags, env=env, model=model, via=kind.supervisor)


def images_of(path):
    with closing(Snapshot(path)) as snapshot:
        return snapshot.manifest.images.archive


def failure_without_shadow(replica):
    first_token(replica)
    settle()
    began = time.perf_counter()
    replica.kill_primary()
    seconds = first_token(replica, began)
    assert replica.status().recoveries[-1].path == "snapshot"
    return seconds


def measure(kind, directory, snapshot, repeats):
    result = {"snapshot_start": [], "no_shadow": []}
    for _ in range(repeats):
        settle()
        began = time.perf_counter()
        with start(kind, directory) as replica:
            assert replica.wait_for("serving", interval=0.03).started_from == "snapshot"
            result["snapshot_start"].append(first_token(replica, began))
            result["no_shadow"].append(failure_without_shadow(replica))
    result |= restores.compare(snapshot, directory / "restores", repeats)
    say(str(result))
    write_llama(model := directory / "small" / "model", **TENTH)
    with start(kind, directory / "small", *TENTH_OF_KV[kind.name], model=model) as small:
        result["small_stored"] = images_of(small.wait_for_snapshot()).stored_size
    images = images_of(snapshot)
    return result | {"stored": images.stored_size, "plain": images.size}


def verdicts(result):
    """Rows of: what, measured, target, met."""
    unprotected = [run["unprotected"] for run in result["kills"]]
    samples = result | {"unprotected": unprotected, "shadow_start": [result["shadow_start"]]}
    for what, name, baseline, target in [
        ("Failure with no shadow, GMS warm", "no_shadow", "restarts", 15),
        ("Start from a snapshot, GMS cold", "snapshot_start", "restarts", 8),
        ("Time without a shadow", "unprotected", "shadow_start", 10),
        ("Restore at 200 MB/s", "slow_compressed", "slow_uncompressed", 2),
        ("Restore from the page cache", "compressed", "plain_images", 1 / 1.5),
    ]:
        ours, theirs = median(samples[name]), median(samples[baseline])
        ratio = theirs / ours
        measured = f"{ours:.2f} s, {ratio:.2f}x as fast as {theirs:.2f} s"
        yield what, measured, f">= {target:.2g}x", ratio >= target
    share, growth = (
        result["stored"] / result["plain"],
        result["stored"] / result["small_stored"] - 1,
    )
    measured = f"{format_bytes(result['stored'])}, {share:.1%} of {format_bytes(result['plain'])}"
    yield "Stored size", measured, "<= 40%", share <= 0.4
    yield "With tenfold weights and KV", f"{growth:+.1%}", "within 5%", abs(growth) <= 0.05
