"""vLLM's real parser, with the plugin."""

import pytest

from harness.engines import cpu_environment
from harness.servers import BIN, free_port, run
from llm_recover.contract.pins import Location
from llm_recover.coupling import review
from llm_recover.errors import UsageError
from vllm_recover.coupling import COUPLING

pytestmark = pytest.mark.engine


def vllm(*arguments, **variables):
    return run(BIN / "vllm", *arguments, env=cpu_environment(**variables))


def serve(*flags, **variables):
    return vllm("serve", "m", "--host", "127.0.0.1", "--port", free_port(), *flags, **variables)


@pytest.fixture(scope="module")
def parser():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_RECOVER_CPU", "1")
        from vllm.entrypoints.common.cli_args import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        return make_arg_parser(FlexibleArgumentParser())


def test_the_reviewed_flags_are_those_of_the_real_parser(parser):
    """They were found in the source, without running it."""
    real = set(parser._option_string_actions) - {"--help"}
    reviewed = review.recorded(COUPLING, COUPLING.releases[-1])
    assert reviewed.unreviewed_flags(sorted(real)) == []
    assert set(reviewed.flags) - real == set()


@pytest.mark.parametrize(
    "flags",
    [
        "--grpc",
        "--worker-cls my.Worker",
        "--distributed-executor-backend ray",
        "--enable-lora -dp 2 --nnodes 4 --data-parallel-external-lb",
        "--data-parallel-backend ray",
        "--no-enable-extensible-kv-cache",
        "--enable-fault-tolerance",
        "--enable-sleep-mode",
        "--enable-cumem-allocator",
        "--checkpoint-prepare-on-startup",
        "--load-format ipc_cache",
        "--enable-eplb",
        "--enable-elastic-ep",
        "--weight-transfer-config {}",
        "--cpu-offload-gb 1",
        "--offload-group-size 2",
        '--kv-transfer-config {"kv_connector":"MooncakeConnector","kv_role":"kv_both"}',
        '--kv-transfer-config {"kv_connector":"MultiConnector","kv_role":"kv_both",'
        '"kv_connector_extra_config":{"connectors":[{"kv_connector":"NixlPushConnector"}]}}',
        '--kv-events-config {"enable_kv_cache_events":true,"endpoint":"tcp://*:0"}',
        "--ec-transfer-config {}",
        "--ec-events-config {}",
        "--model-share-config {}",
    ],
)
def test_what_cannot_work_is_refused_by_name(parser, flags):
    from vllm_recover.refusals import check_arguments

    check_arguments(parser.parse_args(["m", "-dp", "2", "--load-format", "dummy", "--enable-lora"]))
    with pytest.raises(UsageError, match=flags.split()[0]):
        check_arguments(parser.parse_args(["m", *flags.split()]))


def test_a_refusal_ends_the_command_without_a_second_try():
    result = serve("--plugin", "recover", "--enable-sleep-mode")
    assert result.returncode == 2
    assert "recovery cannot be combined with --enable-sleep-mode" in result.stdout
    assert "starting e2" not in result.stderr


def test_help_lists_our_flags_and_ignores_the_variable():
    result = vllm("serve", "--help=Recovery", LLM_RECOVER=1)
    assert result.returncode == 0
    assert "--recover-shadows" in result.stdout


def test_our_flags_without_the_switch_do_not_run_unprotected():
    assert "need --plugin recover" in serve("--recover-shadows", "2").stderr


def test_a_bad_flag_fails_once_with_vllms_message():
    command = [BIN / "vllm", "serve", "m", "--host", "127.0.0.1", "--port", free_port(), "--oops"]
    result = run(BIN / "llm-recover", "serve", "--", *command, env=cpu_environment())
    assert result.returncode == 2
    assert result.stdout.count("unrecognized arguments: --oops") == 1


def test_an_unsupported_version_is_named(tmp_path):
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    result = serve("--plugin", "recover", PYTHONPATH=tmp_path)
    assert result.returncode == 2
    assert "vLLM 0.99.0 is not supported; recovery needs vLLM 0.35.x or 0.36.x" in result.stdout


@pytest.mark.parametrize(
    "naming_the_draft",
    [
        ["--speculative-config", '{"model": "team/draft", "num_speculative_tokens": 2}'],
        ["--spec-model", "team/draft", "--spec-tokens", "2"],
        ["--spec-model", "team/draft", "--speculative-config", '{"num_speculative_tokens": 2}'],
    ],
)
def test_a_draft_model_is_pinned_however_it_is_named(naming_the_draft, parser, monkeypatch):
    from vllm_recover.server import inputs

    monkeypatch.setattr(inputs, "pin", lambda name, *_: Location(f"/pinned/{name}"))
    args = parser.parse_args(["team/model", *naming_the_draft])
    inputs.use_pinned(args)
    assert args.model == "/pinned/team/model"
    assert args.speculative_config["model"] == "/pinned/team/draft"
    assert args.spec_model is None
