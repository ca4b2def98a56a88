"""deploy/kubernetes/hosts. No cluster takes part, and LeaderWorkerSet's schema is not at hand."""

import os
import re
from pathlib import PurePosixPath

import pytest
import yaml

from harness.servers import BIN
from llm_recover import options
from tests.project.test_deploy import DEPLOY, assert_needs_keys, check

pytestmark = pytest.mark.slow

# What LeaderWorkerSet adds to each pod: two of its labels, and its variables.
SET = "leaderworkerset.sigs.k8s.io/name"
INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
VARIABLES = {
    "--nnodes": "LWS_GROUP_SIZE",
    "--node-rank": "LWS_WORKER_INDEX",
    "--master-addr": "LWS_LEADER_ADDRESS",
}


@pytest.fixture(scope="module")
def build(program, tmp_path_factory):
    def objects_by_kind(variant):
        folder = tmp_path_factory.mktemp(variant)
        path = os.path.relpath(DEPLOY / "kubernetes" / variant, folder)
        overlay = {"resources": [path], "namePrefix": "a-"}
        (folder / "kustomization.yaml").write_text(yaml.dump(overlay))
        built = check(program("kubectl"), "kustomize", folder)
        return {each["kind"]: each for each in yaml.safe_load_all(built)}

    return objects_by_kind


@pytest.fixture(scope="module")
def hosts(build):
    return build("hosts")


@pytest.fixture(scope="module")
def shadow(build):
    return build("shadow")


@pytest.fixture
def group(hosts):
    return hosts["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]


def templates(group):
    return group["leaderTemplate"], group["workerTemplate"]


def container_of(template):
    (container,) = template["spec"]["containers"]
    return container


def values_of(container):
    return {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def test_the_pods_the_service_and_the_policy_fit_the_schemas(hosts, group, tmp_path):
    head = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "host"}}
    pods = [head | {"template": template} for template in templates(group)]
    objects = [*pods, hosts["Service"], hosts["NetworkPolicy"]]
    (path := tmp_path / "built.yaml").write_text(yaml.dump_all(objects))
    report = check(BIN / "kubernetes-validate", "--strict", path)
    assert report.count("INFO") == len(report.splitlines()) == len(objects), report


def test_hosts_start_together_and_restart_alone(hosts, group):
    workers = hosts["LeaderWorkerSet"]
    assert workers["apiVersion"] == "leaderworkerset.x-k8s.io/v1"
    spec = without(workers["spec"], "leaderWorkerTemplate")
    assert spec == {"replicas": 2, "startupPolicy": "LeaderCreated"}
    rest = without(group, "leaderTemplate", "workerTemplate")
    assert rest == {"size": 2, "restartPolicy": "None"}


def test_the_command_spans_the_groups_gpus(group):
    container = container_of(group["leaderTemplate"])
    flags = dict(word.split("=") for word in container["args"] if word.startswith("--"))
    assert {flag: flags[flag] for flag in VARIABLES} == {f: f"$({v})" for f, v in VARIABLES.items()}
    gpus = group["size"] * int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert int(flags["--tensor-parallel-size"]) == gpus == 16
    assert int(flags["--port"]) == container["ports"][0]["containerPort"]
    assert int(flags["--master-port"]) not in range(11000, 15000)  # the engines' own


def test_the_leader_is_hardened_and_probed_like_a_replica_on_one_host(group, shadow):
    leader, single = group["leaderTemplate"], shadow["Deployment"]["spec"]["template"]
    assert leader["metadata"] == single["metadata"]
    sized = ("containers", "volumes")
    assert without(leader["spec"], *sized) == without(single["spec"], *sized)
    ours, theirs = container_of(leader), container_of(single)
    own = ("args", "env", "resources", "volumeMounts")
    assert without(ours, *own) == without(theirs, *own)
    assert values_of(theirs).items() <= values_of(ours).items()
    assert_needs_keys(ours, "vllm")


def test_a_follower_differs_only_in_having_no_http(group):
    leader, follower = templates(group)
    assert follower["metadata"] == without(leader["metadata"], "annotations")
    assert without(follower["spec"], "containers") == without(leader["spec"], "containers")
    leads, follows = container_of(leader), container_of(follower)
    assert follows["args"] == [*leads["args"], "--headless"]
    probes = ("startupProbe", "livenessProbe")
    http = ("ports", "readinessProbe")
    assert without(follows, "args", *probes) == without(leads, "args", *probes, *http)
    for probe in probes:
        assert follows[probe]["exec"] == {"command": ["llm-recover", "status"]}
        assert follows[probe]["timeoutSeconds"] >= 10


def test_the_certificate_comes_from_the_secret_that_the_manual_creates(group):
    leader = group["leaderTemplate"]
    container = container_of(leader)
    path = PurePosixPath(values_of(container)[options.variable_of("peer_certificate")])
    (mount,) = [m for m in container["volumeMounts"] if m["mountPath"] == str(path.parent)]
    (secret,) = [v["secret"] for v in leader["spec"]["volumes"] if v["name"] == mount["name"]]
    assert secret["items"] == [{"key": path.name, "path": path.name}]
    assert (secret["defaultMode"], secret.get("optional")) == (0o440, None)
    manual = (DEPLOY.parent / "docs" / "deployment.md").read_text()
    assert re.search(f"secret generic {secret['secretName']} --from-file={path.name}\n", manual)


def test_clients_reach_only_leaders_and_hosts_reach_each_other(hosts, shadow):
    name = hosts["LeaderWorkerSet"]["metadata"]["name"]
    service = hosts["Service"]
    assert service["metadata"]["name"] != name  # LeaderWorkerSet needs that for a headless one
    assert service["spec"] == shadow["Service"]["spec"] | {"selector": {SET: name, INDEX: "0"}}

    members = {"podSelector": {"matchLabels": {SET: name}}}
    single = shadow["NetworkPolicy"]["spec"]
    ingress = [*single["ingress"], {"from": [members]}]
    assert hosts["NetworkPolicy"]["spec"] == single | members | {"ingress": ingress}
