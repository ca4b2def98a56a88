"""The files in `deploy/`, checked by the programs that read them. No cluster takes part."""

import json
import os
import re
import shlex

import pytest
import yaml

from harness.servers import BIN, ROOT, environment, run
from llm_recover import options
from llm_recover.contract.http import LIVENESS_ROUTE
from llm_recover.contract.plugin import plugin_for
from tests.support.metrics import scrape

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus" / "alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
PANELS = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# One value a minute, of a replica that has had one clean failover and some planned handovers.
HEALTHY = {
    "up{}": "1x30",
    "llm_recover_serving{}": "1x10 0 1x18",
    "llm_recover_recovering{}": "0x10 1 0x18",
    "llm_recover_shadows_wanted{}": "1x30",
    "llm_recover_shadows_ready{}": "1x10 0x5 1x13",
    "llm_recover_alerts{}": "0x30",
    'llm_recover_recoveries_total{cause="exit",path="shadow",}': "0x11 1x18",
    'llm_recover_recoveries_total{cause="planned",path="shadow",}': "0+1x30",
    'llm_recover_requests_failed_total{code="413",}': "0+1x30",
}
TROUBLE = {
    "LlmReplicaUnreachable": ("up{}", "1x10 0x19"),
    "LlmRecoveryIsSlow": ("llm_recover_recovering{}", "0x26 1x3"),
    "LlmRequestsFail": ('llm_recover_requests_failed_total{code="503",}', "0x27 1x2"),
    "LlmReplicaUnprotected": ("llm_recover_shadows_ready{}", "1x10 0x19"),
    "LlmEnginesKeepFailing": ('llm_recover_recoveries_total{cause="hang",path="gms",}', "0x9 3x20"),
    "LlmDeviceError": ('llm_recover_recoveries_total{cause="device",path="cold",}', "0x9 1x20"),
    "LlmReplicaNeedsAttention": ("llm_recover_alerts{}", "0x20 1x9"),
}


def check(*command, **kwargs):
    result = run(*command, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("variant", ["shadow", "snapshot"])
def test_the_manifests_fit_the_schemas_and_the_product(program, tmp_path, variant, engine):
    here = os.path.relpath(DEPLOY / "kubernetes", tmp_path)
    components = [f"{here}/sglang"] * (engine == "sglang")
    overlay = {"resources": [f"{here}/{variant}"], "components": components, "namePrefix": "a-"}
    (tmp_path / "kustomization.yaml").write_text(yaml.dump(overlay))
    (built := tmp_path / "built.yaml").write_text(check(program("kubectl"), "kustomize", tmp_path))
    assert "ERROR" not in check(BIN / "kubernetes-validate", "--strict", built)

    service, deployment, budget, policy = yaml.safe_load_all(built.read_text())
    template = deployment["spec"]["template"]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert budget["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    (container,) = template["spec"]["containers"]
    assert (container["image"], container["args"][0]) == (f"llm-recover:{variant}", engine)
    assert f" AS {variant}\n" in (DEPLOY / "Dockerfile").read_text()
    assert container["securityContext"].get("privileged", False) == (variant == "snapshot")
    assert all(len(volume) == 2 for volume in template["spec"]["volumes"])  # a name and one source

    served = plugin_for(container["args"]).describe(container["args"])
    assert str(served.endpoint) == f"http://0.0.0.0:{container['ports'][0]['containerPort']}"
    assert container["readinessProbe"]["httpGet"]["path"] in served.readiness_routes
    assert container["livenessProbe"]["httpGet"]["path"] == LIVENESS_ROUTE
    settings = options.resolve(
        {}, {e["name"]: e["value"] for e in container["env"] if "value" in e}
    )
    assert 30 < settings.drain_timeout < template["spec"]["terminationGracePeriodSeconds"] - 60
    assert settings.wait_for_shadow
    assert str(settings.dir.parent) in [mount["mountPath"] for mount in container["volumeMounts"]]
    startup = container["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] >= settings.start_timeout
    assert_needs_keys(container, engine)
    assert_admits_only_labelled_clients(policy, template)
    if variant == "snapshot":
        assert_keeps_to_its_own_folders(deployment)


def assert_needs_keys(container, engine):
    sources = {entry["name"]: entry.get("valueFrom", {}) for entry in container["env"]}
    keys = {name: s["secretKeyRef"] for name, s in sources.items() if "secretKeyRef" in s}
    assert not any(key.get("optional") for key in keys.values())
    if engine == "vllm":
        assert keys.keys() == {"VLLM_API_KEY"}
    else:
        assert keys.keys() == {"API_KEY", "ADMIN_API_KEY"}
        assert {"--api-key=$(API_KEY)", "--admin-api-key=$(ADMIN_API_KEY)"} < {*container["args"]}


def assert_admits_only_labelled_clients(policy, template):
    assert policy["spec"]["podSelector"]["matchLabels"] == template["metadata"]["labels"]
    (rule,) = policy["spec"]["ingress"]
    client = {"matchLabels": {"llm-recover-client": "true"}}
    assert [peer["podSelector"] for peer in rule["from"]] == [client, client]


def assert_keeps_to_its_own_folders(deployment):
    template = deployment["spec"]["template"]
    assert template["metadata"]["annotations"]["llm-recover/deployment"] == "a-llm"
    on_node = {volume["name"] for volume in template["spec"]["volumes"] if "hostPath" in volume}
    mounts = template["spec"]["containers"][0]["volumeMounts"]
    folders = [mount.get("subPathExpr") for mount in mounts if mount["name"] in on_node]
    assert folders == ["$(POD_NAMESPACE)/$(DEPLOYMENT)"] * 2


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a"}, "GPU-a"),
        *(({"NVIDIA_VISIBLE_DEVICES": given}, None) for given in ("void", "all", "0,1")),
        ({"NVIDIA_VISIBLE_DEVICES": "void", "GPUS_ASKED_FOR": "2"}, ""),
        ({"NVIDIA_VISIBLE_DEVICES": "void", "HAS_THE_NODE": "1"}, ""),
    ],
)
def test_the_privileged_container_keeps_to_its_gpus(tmp_path, variables, visible):
    patch = yaml.safe_load((DEPLOY / "kubernetes" / "snapshot" / "privileged.yaml").read_text())
    for name, line in {
        "llm-recover": 'echo "$CUDA_VISIBLE_DEVICES|$1|$2|$3"',
        "chmod": 'echo "chmod $*"',
        "nvidia-smi": 'echo "GPU 0: H100 (UUID: GPU-a)"; echo "GPU 1: H100 (UUID: GPU-b)"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}")
        (tmp_path / name).chmod(0o755)
    (container,) = patch["spec"]["template"]["spec"]["containers"]
    env = {entry["name"]: entry.get("value", "") for entry in container["env"]} | variables
    result = run(*container["command"], "a $b", env=env | {"PATH": f"{tmp_path}:{os.defpath}"})
    if visible is None:
        assert (result.returncode, result.stdout) == (2, "")
        assert "sees 2 GPUs and asked for 1" in result.stderr
    else:
        assert result.stdout == f"chmod 700 /cache /var/lib/llm-recover\n{visible}|serve|--|a $b\n"


def test_systemd_accepts_the_unit(program, tmp_path):
    unit = (DEPLOY / "llm-recover.service").read_text().replace("/opt/engine/bin", str(BIN))
    (path := tmp_path / "llm-recover.service").write_text(unit)
    result = run(program("systemd-analyze"), "verify", "--recursive-errors=no", path)
    assert result.returncode == 0, result
    assert path.name not in result.stdout + result.stderr, result
    command = shlex.split(re.search("ExecStart=.* -- (.*)", unit)[1])
    assert plugin_for(command).describe(command).endpoint.host == "127.0.0.1"
    assert re.search("^EnvironmentFile=/", unit, re.MULTILINE)  # with a dash it could be missing
    folders = re.findall(r"^(\w+Directory)=", unit, re.MULTILINE)
    assert re.findall(r"^(\w+Directory)Mode=0700$", unit, re.MULTILINE) == folders


def test_each_alert_fires_for_its_trouble_and_none_for_a_clean_failover(program, tmp_path):
    def scenario(series, firing, minutes):
        labelled = {n.replace("}", 'job="llm-recover",instance="a"}'): v for n, v in series.items()}
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})'}
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": v} for name, v in labelled.items()],
            "promql_expr_test": [
                query | {"eval_time": f"{minute}m", "exp_samples": expected} for minute in minutes
            ],
        }

    assert TROUBLE.keys() == RULES.keys()
    tests = [scenario(HEALTHY, [], range(31))]
    tests += [scenario(HEALTHY | dict([series]), [name], [30]) for name, series in TROUBLE.items()]
    (path := tmp_path / "tests.yaml").write_text(
        yaml.dump({"rule_files": [str(ALERTS)], "tests": tests})
    )
    check(program("promtool"), "test", "rules", path)
    check(program("promtool"), "check", "config", DEPLOY / "prometheus" / "prometheus.yaml")


def test_the_dashboard_the_alerts_and_the_manual_name_metrics_that_exist(
    program, scripted, tmp_path
):
    queries = [re.sub(r"\$__\w+", "5m", query) for query in QUERIES]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    (path := tmp_path / "rules.yaml").write_text(
        yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    check(program("promtool"), "check", "rules", path)

    replica = scripted()
    replica.wait_for("parked")
    replica.kill_primary()
    replica.wait_for_recovery()
    served = {key if isinstance(key, str) else key[0] for key in scrape(replica)} - {"scripted"}
    assert set(re.findall(r"llm_recover_\w+", str([QUERIES, RULES]))) <= served
    text = replica.http.get("/metrics").text
    check(program("promtool"), "check", "metrics", input=text, env=environment())
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert not [n for n in re.findall(r"TYPE llm_recover_(\w+)", text) if f"`{n}`" not in manual]
