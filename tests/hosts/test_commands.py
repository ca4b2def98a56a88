"""What each engine's command says of its hosts, and how two hosts are compared."""

import json
import random
import shlex
import ssl
from contextlib import suppress

import pytest
import trustme

from harness.servers import BIN, run
from llm_recover.contract.hosts import Seat, is_loopback
from llm_recover.contract.pins import Input
from llm_recover.doctor import peers
from llm_recover.errors import UsageError
from llm_recover.inputs import pinning, samples
from llm_recover.supervisor.hosts import trust
from llm_recover.supervisor.hosts.likeness import Likeness, digests_of_flags
from llm_recover.supervisor.leader import seating
from sglang_recover.command import PLUGIN as SGLANG
from vllm_recover.command import PLUGIN as VLLM

PLUGINS = {"vllm": VLLM, "sglang": SGLANG}


def describe(command):
    engine, *flags = shlex.split(command)
    return PLUGINS[engine].describe([engine, "serve", "m", *flags])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("vllm -tp 8 -dp 2 -dpl 2 -dpr 0", None),
        ("vllm --data-parallel-rank 0", None),
        ("vllm --nnodes 2 --master-addr a", "node 0 of 2, api, leads at a:29501"),
        (
            "vllm -n 2 -r 1 --headless --master_port=7",
            "node 1 of 2, nothing, follows at 127.0.0.1:7",
        ),
        (
            "vllm --nnod 3 --node-r 2 -asc 0 --master-addr ::1",
            "node 2 of 3, nothing, follows at [::1]:29501",
        ),
        ("vllm -dp 4 -dpl 2 -dpa a -dpp 9", "DP ranks 0-1 of 4, api, leads at a:9"),
        (
            "vllm -dp 4 -dpl 2 -dpr 2 -dpa a --headless",
            "DP ranks 2-3 of 4, nothing, follows at a:29550",
        ),
        ("vllm -dp 4 -dpl 2 -dpr 2 -dpa a -dph", "DP ranks 2-3 of 4, api, follows at a:29550"),
        ("vllm -dp 4 -dpl 0 -dpa a", "the API host of 4, api, leads at a:29550"),
        ("vllm -dp 4 -dpa a --headless", "DP ranks 0-3 of 4, nothing, follows at a:29550"),
        ("vllm -dp 2 -dpn 1 -dpa a", "DP rank 1 of 2, api, follows at a:29550"),
        ("vllm -dp 4 -dpn 3 -n 2 -r 1 --master-addr a", "DP rank 3 of 4, api, follows at a:29501"),
        ("sglang --tp 8 --dist-init-addr a:5", None),
        ("sglang --nnodes 2 --dist-init-addr a:5", "node 0 of 2, api, leads at a:5"),
        (
            "sglang --nnodes=2 --node-rank 1 --nccl-init-addr [::1]:5",
            "node 1 of 2, health, follows at [::1]:5",
        ),
    ],
)
def test_a_command_gives_its_hosts_seat(command, expected):
    hosts = describe(command).hosts
    seat = hosts and hosts.seat
    role = seat and ("leads" if seat.leads else "follows")
    assert (
        seat and f"{seat.name} of {seat.total}, {seat.front}, {role} at {hosts.leader_address}"
    ) == expected


@pytest.mark.parametrize("engine", PLUGINS)
def test_a_configuration_file_gives_the_same(engine, tmp_path):
    meeting = {"vllm": "master-addr: a\nheadless: true", "sglang": "dist-init-addr: a:29501"}[
        engine
    ]
    (tmp_path / "c.yaml").write_text(f"nnodes: 2\nnode_rank: 0\n{meeting}\n")
    hosts = describe(f"{engine} --config {tmp_path}/c.yaml --node-rank 1").hosts
    assert (hosts.seat.name, hosts.seat.leads, hosts.leader_address) == ("node 1", False, "a:29501")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm --nnodes 2 --headless", "node 0 leads the replica, and so cannot be --headless"),
        ("vllm --nnodes 2 --node-rank 2", "node 2, of 2 that count from 0"),
        ("vllm -dp 4 -dpl 2 -dpr 3", "DP ranks 3-4, of 4"),
        ("vllm --nnodes 2 --node-rank '$(INDEX)'", "--node-rank/-r: invalid int value"),
        ("vllm --nnodes 2 --master-port 0", "cannot meet on the port 0"),
        ("sglang --nnodes 2", "needs --dist-init-addr HOST:PORT"),
        ("sglang --nnodes 2 --dist-init-addr leader", "needs --dist-init-addr HOST:PORT"),
    ],
)
def test_a_seat_that_cannot_be_is_named(command, cause):
    with pytest.raises(UsageError, match=cause):
        describe(command)


@pytest.mark.parametrize(
    ("leaders", "followers", "difference"),
    [
        (
            "vllm -n 2 -tp 2 --seed 1 --api-key k --port 1",
            "vllm --seed=1 -tp 2 -n 2 -r 1 --headless",
            None,
        ),
        ("vllm -n 2 --max-model-len 9", "vllm -n 2 -r 1 --max_model_len 9 --plugin recover", None),
        (
            "vllm -n 2 --seed -1 --enforce-eager",
            "vllm -n 2 -r 1 --seed -2",
            "--enforce-eager, --seed",
        ),
        ("vllm -n 2 --compilation-config.mode 3", "vllm -n 2 -r 1", "--compilation-config.mode"),
        (
            "sglang --nnodes 2 --dist-init-addr a:1",
            "sglang --nnodes 2 --dist-init-addr b:1 --node-rank 1",
            None,
        ),
    ],
)
def test_commands_are_compared_flag_by_flag(leaders, followers, difference):
    services = describe(leaders), describe(followers)
    first, second = (
        Likeness([], digests_of_flags(each.engine_arguments, each.hosts.own_flags))
        for each in services
    )
    expected = difference and f"its command differs from the leader's in {difference}"
    assert second.difference_from(first) == expected


def test_absent_seats_are_named_and_none_can_overlap_the_leaders():
    def ranks(first, count):
        return Seat("DP rank", first, count, 16, "api")

    assert seating.absent(ranks(0, 4), [ranks(8, 4), ranks(13, 3)]) == (
        "DP ranks 4-7",
        "DP rank 12",
    )
    assert seating.absent(ranks(0, 0), [ranks(0, 16)]) == ()
    assert seating.misfit(ranks(3, 4), ranks(0, 4)) == "the leader is DP ranks 0-3"
    assert seating.misfit(ranks(0, 4), ranks(0, 0)) is None


def test_only_a_spelling_is_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.0.1.1", "::1", "localhost", "LOCALHOST"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "10.0.0.1", "leader", "localhost.example"]))


async def test_a_checkpoint_is_known_by_its_bytes_wherever_they_lie(tmp_path):
    weights = random.Random(0).randbytes(8 << 20)
    one_tensor_tuned = weights[:5_000_000] + bytes(64 << 10) + weights[5_000_000 + (64 << 10) :]

    async def digests(name, data, **others):
        (tmp_path / name).mkdir()
        for file, content in {"model.safetensors": data, "config.json": b"{}", **others}.items():
            (tmp_path / name / file).write_bytes(content)
        return samples.digests_of(
            await pinning.pin(Input(str(tmp_path / name), "model"), tmp_path / "pins", {})
        )

    first = await digests("first", weights)
    assert await digests("copy", weights, **{"README.md": b"new", "model.bin": b"old"}) == first
    assert await digests("tuned", one_tensor_tuned) != first
    cut = await digests("cut", weights[:-1])
    assert samples.differences(first, cut) == ["model.safetensors"]
    assert samples.differences({"config.json": first["config.json"]}, cut) == []
    assert await digests("longer", weights, **{"config.json": b'{"rope": 2}'}) != first


def test_the_command_makes_a_private_certificate_and_replaces_no_file(tmp_path):
    path = tmp_path / "peers.pem"
    assert run(BIN / "llm-recover", "peer-certificate", path).returncode == 0
    made = path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    again = run(BIN / "llm-recover", "peer-certificate", path)
    assert (again.returncode, "File exists" in again.stderr, path.read_bytes()) == (2, True, made)


def test_a_certificate_as_people_save_it_is_the_same_or_names_its_fault(tmp_path):
    path = tmp_path / "peers.pem"
    trust.create(path)
    made = path.read_bytes()
    fingerprint = trust.load(path).fingerprint
    certificate, end, key = made.partition(b"-----END CERTIFICATE-----\n")
    same = [
        made.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + made,
        b"# ours\n" + made.strip(),
        key + certificate + end,
    ]
    for content in same:
        path.write_bytes(content)
        assert trust.load(path).fingerprint == fingerprint
    for content in (b"", certificate + end, key, made.decode().encode("utf-16")):
        path.write_bytes(content)
        with pytest.raises(UsageError, match="must hold a certificate and its key"):
            trust.load(path)
    with pytest.raises(UsageError, match=r"cannot read .* No such file"):
        trust.load(tmp_path / "none.pem")


def shake_hands(leaders, followers):
    to_leader, to_follower = ssl.MemoryBIO(), ssl.MemoryBIO()
    leader = trust.load(leaders).as_leader.wrap_bio(to_leader, to_follower, server_side=True)
    follower = trust.load(followers).as_follower.wrap_bio(to_follower, to_leader)
    for side in (follower, leader) * 2:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return leader.getpeercert()


def test_an_authoritys_certificate_serves_and_its_other_ones_do_not(tmp_path):
    authority = trustme.CA()
    for name in ("ours", "theirs"):
        issued = authority.issue_cert(name).private_key_and_cert_chain_pem.bytes()
        (tmp_path / name).write_bytes(issued + authority.cert_pem.bytes())
    assert shake_hands(tmp_path / "ours", tmp_path / "ours")
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(tmp_path / "ours", tmp_path / "theirs")


def test_doctor_checks_the_certificate_the_ports_and_the_hosts_own_address(tmp_path, monkeypatch):
    path = tmp_path / "peers.pem"
    trust.create(path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    findings = peers.check_all(path)
    assert [finding.result for finding in findings] == ["ok"] * 3
    assert findings[0].detail.startswith(trust.load(path).fingerprint)
    path.chmod(0o644)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setattr(peers.socket, "gethostname", lambda: "localhost")
    assert [finding.result for finding in peers.check_all(path)] == ["warning", "ok", "warning"]


@pytest.mark.slow
def test_doctor_takes_the_option(tmp_path):
    result = run(BIN / "llm-recover", "doctor", "--json", "--peer-certificate", tmp_path / "none")
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert (result.returncode, findings["peer certificate"]["result"]) == (1, "problem")
