"""The program that says what is installed: `python -m llm_recover.engine.installation ENGINE`.

A supervisor of any earlier release may run it, so its name and its fields must stay.
"""

import sys
from importlib import metadata

import msgspec

from llm_recover.contract import control
from llm_recover.system import loaded_files


class Installation(msgspec.Struct):
    llm_recover: str
    protocol: int
    engine: str | None  # with its version
    stamps: dict[str, str]  # of files that an installer would touch


def describe(engine: str) -> Installation:
    ours = metadata.distribution("llm-recover")
    theirs = next(iter(metadata.distributions(name=engine)), None) if engine else None
    files = [control.__file__]
    for package in filter(None, (ours, theirs)):
        folder = f"{package.name.replace('-', '_')}-{package.version}.dist-info"
        files.append(str(package.locate_file(f"{folder}/METADATA")))
    version = f"{engine} {theirs.version}" if theirs else None
    return Installation(ours.version, control.VERSION, version, loaded_files.stamps(files))


if __name__ == "__main__":
    print(msgspec.json.encode(describe(sys.argv[1])).decode())
