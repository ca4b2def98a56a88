"""Checks a plugin against a release of its engine, which is neither installed nor imported.

Exits with 1 if a name that the plugin uses is missing, and with 3 if there is only something to
read: a changed signature or body, or a new flag.
"""

import argparse
import pkgutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from llm_recover.coupling import Coupling, review
from llm_recover.coupling.check import SourceCheck
from llm_recover.coupling.declaration import release_of
from llm_recover.coupling.outline import Function

ROOT = Path(__file__).resolve().parents[1]
PIP = ROOT / ".tools" / "uv" / "bin" / "pip"
MISSING = 1
UNREVIEWED = 3


def download(engine: str, version: str, sources: Path) -> Path:
    """Unpack the Python files of a release's wheel. They stay, for reading and for `diff`."""
    unpacked = sources / f"{engine}-{version}"
    if unpacked.exists():
        return unpacked
    sources.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=sources) as scratch:
        # Only a wheel: pip would run code from a source archive.
        command = [str(PIP), "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        command += ["--disable-pip-version-check", "--dest", scratch, f"{engine}=={version}"]
        if subprocess.run(command).returncode:
            sys.exit(f"cannot download a wheel of {engine} {version}")
        (wheel,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            wanted = [name for name in archive.namelist() if name.endswith((".py", "/METADATA"))]
            archive.extractall(Path(scratch, "unpacked"), wanted)
        Path(scratch, "unpacked").rename(unpacked)
    return unpacked


def differences(check: SourceCheck, old: review.Review, new: review.Review) -> dict[str, list[str]]:
    def located(name: str) -> str:
        function = check.source.find(name)
        assert isinstance(function, Function)
        return f"{name}\n    {function.file}:{function.line}"

    return {
        "Changed signatures": [
            f"{name}\n    was {old.signatures[name]}\n    now {signature}"
            for name, signature in new.signatures.items()
            if old.signatures.get(name, signature) != signature
        ],
        "Patched, overridden or repeated bodies that differ from the reviewed ones": [
            located(name) for name, body in new.bodies.items() if old.bodies.get(name) != body
        ],
        "Methods that only a base class still defines": old.left_to_a_base(check),
        "Overridden without @override": sorted(check.uses.unmarked_overrides),
        "Unreviewed flags": sorted(set(new.flags) - set(old.flags)),
        "Flags that are gone": sorted(set(old.flags) - set(new.flags)),
    }


def report(check: SourceCheck, record: bool) -> int:
    coupling = check.coupling
    old = review.recorded(coupling, check.release)
    new = review.as_found(check)
    missing = check.missing()
    to_read = differences(check, old, new)
    print(f"{coupling.engine} {check.version}, against the review of {old.version or 'nothing'}")
    for title, lines in {"Missing names": missing, **to_read}.items():
        if lines:
            print(f"\n{title} ({len(lines)}):", *lines, sep="\n  ")
    if missing:
        return MISSING
    if record:
        print(f"\nRecorded in {review.record(coupling, release_of(check.version), new)}")
    elif any(to_read.values()):
        return UNREVIEWED
    else:
        print(f"All {len(check.declared() | check.uses.names)} names are there, as reviewed.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["sglang", "vllm"])
    origin = parser.add_mutually_exclusive_group(required=True)
    origin.add_argument("--version", help="download this release")
    origin.add_argument("--source", type=Path, help="a site-packages, or an unpacked wheel")
    parser.add_argument("--keep-in", type=Path, default=ROOT / "build" / "engines")
    parser.add_argument("--record", action="store_true", help="what is listed has been reviewed")
    args = parser.parse_args()
    coupling: Coupling = pkgutil.resolve_name(f"{args.engine}_recover.coupling:COUPLING")
    source = args.source or download(args.engine, args.version, args.keep_in)
    found = list(metadata.distributions(name=args.engine, path=[str(source)]))
    if not found:
        parser.error(f"{source} does not hold {args.engine}")
    return report(SourceCheck(coupling, source / args.engine, found[0].version), args.record)


if __name__ == "__main__":
    sys.exit(main())
