"""What a plugin uses of its engine, as data, and a check of that against the engine's source.

An engine promises none of these names. If it renames a method that we override, ours stays and
does nothing. So a replica's start, `doctor` and `make check-engine` look each name up, in the
engine's source and without importing it.

These are found in the plugin's own source, and need no list:

- all that it imports from the engine, and attributes of those modules and classes;
- attributes of a parameter, variable or `self.name` that is annotated with an engine's class;
- in a subclass of an engine's class: each method marked `@override` (from `typing_extensions`;
  mark only the engine's methods), and each `self.name` that the plugin does not define itself.

A branch on `... == "0.35"`, for a supported release, counts only for that release.

The rest is declared in `ENGINE_recover/coupling.py`, which must import no part of the engine:

    COUPLING = Coupling(
        engine="vllm",
        plugin="vllm_recover",
        releases=("0.35", "0.36"),
        patches=[Patch("vllm.config.ModelConfig.compile_factors", "inputs.factors", "Why.")],
        assigned=["vllm.v1.request.Request.num_preemptions"],
        used=["vllm.v1.core.sched.scheduler.Scheduler.requests"],
        flag_sources=["vllm.engine.arg_utils"],
    )

`Coupling` explains each field. Give it to the plugin's `ServeCommand` as `coupling`, and apply the
patches from the same `Patch` objects. Then, for each supported release, read what this prints and
record it in `ENGINE_recover/reviewed/RELEASE.json`:

    python tools/check_engine.py vllm --source .venv-vllm/lib/python3.11/site-packages --record

Outsiders use `Coupling` and `Patch`, and the modules `check` and `review`.
"""

from llm_recover.coupling.declaration import Coupling, Patch

__all__ = ["Coupling", "Patch"]
