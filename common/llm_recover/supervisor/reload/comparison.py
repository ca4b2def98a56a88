"""What differs between two commands, their variables and the files that their engines read."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from llm_recover.contract import flags, loaded
from llm_recover.policy.changes import Changes
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.state.baseline import Baseline

_TOKENS = re.compile(r"(\d+)([kKmM]?)")
_FACTORS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_MODELS_CONFIGURATION = "config.json"
# The flags and the files tell these apart better than the engine's digests do.
_COMPARED_OTHERWISE = ("names and keys", "configuration")


def changed_flags(old: Launcher, new: Launcher) -> list[str]:
    return sorted(set(map(flags.plain_name, _differing(_flags_of(old), _flags_of(new)))))


def changes_between(old: Launcher, olds: Baseline, new: Launcher, news: Baseline) -> Changes:
    kinds = new.service.flag_kinds
    variables = _differing(old.inputs.environment, new.inputs.environment)
    changed = {*changed_flags(old, new), *variables}
    changed -= {*kinds.harmless, *flags.MODEL_FLAGS, kinds.key_variable}
    of_model = sorted(changed.intersection(kinds.of_model))
    has_same_weights = [p.key for p in olds.weights] == [p.key for p in news.weights]
    # A loader that names no files gives no other evidence.
    has_same_files = all(plan.files for plan in news.weights) and _files(olds) == _files(news)
    if not (has_same_weights or has_same_files):
        of_model.append("the checkpoint")
    files = _differing(_small_files(old), _small_files(new))
    of_model += [file for file in files if file == _MODELS_CONFIGURATION]
    parts = loaded.differing(olds.loaded or {}, news.loaded or {})
    of_text = sorted(changed.intersection(kinds.of_text)) + files
    of_text += [f"the {part}" for part in parts if part not in _COMPARED_OTHERWISE]
    context = kinds.context if kinds.context in changed else None
    return Changes(
        of_model,
        of_text,
        unknown=sorted(name for name in changed - {*of_model, *of_text, context} if name),
        context=context,
        has_longer_context=0 < _context_of(old) < _context_of(new),
        has_same_weights=has_same_weights,
        has_same_kv_size=[p.kv.blocks for p in olds.plans] == [p.kv.blocks for p in news.plans],
    )


def _differing(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def _flags_of(launcher: Launcher) -> dict[str, list[str]]:
    return flags.values_by_flag(launcher.service.engine_arguments)


def _files(baseline: Baseline) -> list[dict[str, str]]:
    return [plan.files for plan in baseline.weights]


def _small_files(launcher: Launcher) -> dict[str, set[str]]:
    """Their digests, by their names. A `--config` is left out, since its flags are compared."""
    found: dict[str, set[str]] = {}
    for pin in launcher.inputs.pins:
        if pin.input.name != launcher.service.config_file:
            for name, digest in pin.digests.items():
                found.setdefault(PurePath(pin.input.name, name).name, set()).add(digest)
    return found


def _context_of(launcher: Launcher) -> int:
    """0 if the engine chooses it."""
    given: Sequence[str] = _flags_of(launcher).get(launcher.service.flag_kinds.context or "", ())
    match = _TOKENS.fullmatch(given[0]) if given else None
    return int(match[1]) * _FACTORS[match[2]] if match else 0
