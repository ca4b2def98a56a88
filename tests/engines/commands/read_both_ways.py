"""`python -m tests.engines.commands.read_both_ways ENGINE FOLDER`, in that engine's environment.

It prints the spellings that the engine's real parser accepts and that mean something else to us.
"""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

from llm_recover import options
from llm_recover.errors import UsageError

SWITCH_VALUES = ["true", "false", "'off'", "", "[]", "1"]
VALUES = [*SWITCH_VALUES, "none", "''", "2", "060", "'2'", "~/a b", "[8]", "[/a, /b]", "/a, /b"]
KEYS = ["recover-shadows", "recover_shadows", "recover-snapshot-dir", "recover-gms-socket"]
KEYS += ["recover-snapshot-compression", "no-recover-snapshot-compression", "recover-hang"]
KEYS += ["port", "por", "host"]
TLS_KEYS = ["enable-ssl-refresh", "enable_ssl_refresh", "ssl-keyfile-password"]
FLAGS = ["--port", "--host", "--ssl-certfile", "--recover-hang-timeout", "--recover-shadows"]
FLAGS += ["--recover_snapshot_dir", "--recover-wait-for-shadow", "--no-recover-wait-for-shadow"]


def vllm_parser():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("command")
    options.add_flags(make_arg_parser(parser))
    return lambda words: parser.parse_args(["serve", "m", *words])


def sglang_parser():
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    options.add_flags(parser)
    merge = ConfigArgumentMerger(parser).merge_config_with_args
    return lambda words: parser.parse_args(merge(["--model-path", "m", *words]))


def spellings(folder):
    """Each with what it says: its words, or the text of its file."""
    config = folder / "config.yaml"
    for text in (f"{key}: {value}" for key in KEYS for value in VALUES):
        config.write_text(text)
        yield text, ["--config", str(config)]
    for entry in (f"{key}: {value}" for key in TLS_KEYS for value in SWITCH_VALUES):
        config.write_text(f"ssl-certfile: c.pem\n{entry}")
        yield entry, ["--config", str(config)]
    config.write_text("port: 2")
    lines = [[f"--config={config}"], ["--confi", str(config)]]
    for beginning in sorted({flag[:end] for flag in FLAGS for end in range(3, len(flag) + 1)}):
        lines += [[beginning], [beginning, "1"], [f"{beginning}=1"]]
    yield from ((" ".join(words), words) for words in lines)


def main(engine, folder):
    parse = {"vllm": vllm_parser, "sglang": sglang_parser}[engine]()
    argparse.ArgumentParser.error = lambda *_: sys.exit(2)  # laying out the usage is slow
    command = import_module(f"{engine}_recover.command")
    outcomes = {"same": [], "refused": [], "different": []}
    for said, words in spellings(Path(folder)):
        try:
            args = parse(words)
        except (SystemExit, ValueError):
            continue
        try:
            service = command.PLUGIN.describe([engine, "serve", "m", *words])
            ours = (service.endpoint, options.resolve(service.flags, {}))
        except UsageError:
            outcomes["refused"].append(said)
            continue
        flags = {name: text for name, text in options.given_flags(args).items() if text != "None"}
        is_same = ours == (command.endpoint_of(args), options.resolve(flags, {}))
        outcomes["same" if is_same else "different"].append(said)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
