"""The manifests on a real API server with its controllers. It has no node, so no pod runs."""

import json
from contextlib import ExitStack

import pytest

from harness.neighbours import only_loopback
from harness.servers import ROOT, Server, environment, run, wait_until
from tests.conftest import skip_except_in_ci
from tests.project.test_deploy import DEPLOY

pytestmark = pytest.mark.long

PROGRAMS = ROOT / ".tools" / "kubernetes" / "bin"
TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def kubectl(namespaces, tmp_path_factory):
    if not (PROGRAMS / "kube-apiserver").exists():
        skip_except_in_ci("`make .tools/kubernetes/bin` needs micromamba")
    folder = tmp_path_factory.mktemp("cluster")
    run("openssl", "genrsa", "-out", key := folder / "key.pem").check_returncode()
    (folder / "tokens").write_text(f"{TOKEN},tester,1,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": TOKEN}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (kubeconfig := folder / "kubeconfig").write_text(json.dumps(config))
    flags = {
        "etcd": [f"--data-dir={folder}/data", "--unsafe-no-fsync"],
        "kube-apiserver": [
            *("--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1"),
            *("--advertise-address=192.0.2.1", "--endpoint-reconciler-type=none"),
            *(f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens", "--allow-privileged"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(
                "--service-account-issuer=https://127.0.0.1",
                "--service-cluster-ip-range=10.0.0.0/24",
            ),
        ],
        "kube-controller-manager": [f"--kubeconfig={kubeconfig}", "--leader-elect=false"],
    }

    def kubectl(words, check=True):
        env = environment(KUBECONFIG=kubeconfig, HOME=folder)
        result = run(PROGRAMS / "kubectl", *words.split(), env=env, cwd=DEPLOY / "kubernetes")
        assert not (check and result.returncode), result.stderr
        return result

    with only_loopback(), ExitStack() as servers:
        for name, words in flags.items():
            if name == "kube-controller-manager":
                wait_until(lambda: not kubectl("get --raw /readyz", check=False).returncode, 120, 1)
            servers.enter_context(Server([PROGRAMS / name, *words], folder / name, environment()))
        yield kubectl


def pods_in(kubectl, namespace):
    return json.loads(kubectl(f"-n {namespace} get pods -o json").stdout)["items"]


def make_namespace(kubectl, name, standard):
    kubectl(f"create namespace {name}")
    labels = (f"pod-security.kubernetes.io/{mode}={standard}" for mode in ("enforce", "warn"))
    kubectl(f"label namespace {name} {' '.join(labels)}")
    kubectl(f"-n {name} create secret generic llm-keys --from-literal=api-key=k")


@pytest.mark.parametrize(
    ("variant", "standard"), [("shadow", "restricted"), ("snapshot", "privileged")]
)
def test_a_variant_gets_its_pods_and_the_off_switch_rolls_out_one_by_one(
    kubectl, variant, standard
):
    make_namespace(kubectl, variant, standard)
    assert kubectl(f"-n {variant} apply -k {variant}").stderr == ""  # not even a warning
    wait_until(lambda: len(pods_in(kubectl, variant)) == 2, 120, 1)
    budget = f"-n {variant} get poddisruptionbudget llm -o jsonpath={{.status.expectedPods}}"
    wait_until(lambda: kubectl(budget).stdout == "2", 60, 1)

    def switched_off():
        variables = [pod["spec"]["containers"][0]["env"] for pod in pods_in(kubectl, variant)]
        return sorted({"name": "LLM_RECOVER", "value": "0"} in each for each in variables)

    kubectl(f"-n {variant} set env deployment/llm LLM_RECOVER=0")
    wait_until(lambda: switched_off() == [False, True], 60, 1)  # no pod ever becomes ready here
    kubectl(f"-n {variant} set env deployment/llm LLM_RECOVER-")
    assert '"LLM_RECOVER"' not in kubectl(f"-n {variant} get deployment llm -o json").stdout


def test_the_restricted_standard_does_refuse_the_privileged_variant(kubectl):
    make_namespace(kubectl, "strict", "restricted")
    assert "would violate PodSecurity" in kubectl("-n strict apply -k snapshot").stderr
