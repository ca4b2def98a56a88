"""The gateway renews its certificate, and reads an encrypted key."""

import http.client
import ssl
from contextlib import closing

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from llm_recover.contract.plugin import plugin_for

pytestmark = pytest.mark.slow

AUTHORITY = trustme.CA()
PASSWORD = "a pass word"


def issue(folder, name):
    """A certificate for `name`, and its encrypted key."""
    issued = AUTHORITY.issue_cert("127.0.0.1", name)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    encryption = serialization.BestAvailableEncryption(PASSWORD.encode())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    folder.mkdir()
    (folder / "tls.key").write_bytes(key.private_bytes(*form, encryption))
    (folder / "tls.crt").write_bytes(issued.cert_chain_pems[0].bytes())
    return folder


def files_in(folder):
    return ["--certfile", folder / "tls.crt", "--keyfile", folder / "tls.key"]


def connect(replica):
    context = ssl.create_default_context()
    AUTHORITY.configure_trust(context)
    return closing(http.client.HTTPSConnection("127.0.0.1", replica.port, context=context))


def name_on(connection):
    connection.request("GET", "/")
    response = connection.getresponse()
    response.read()
    assert response.status == 200
    return dict(connection.sock.getpeercert()["subjectAltName"])["DNS"]


def name_now(replica):
    with connect(replica) as connection:
        return name_on(connection)


def test_a_renewal_reaches_new_connections_and_ends_no_open_one(scripted, tmp_path):
    mounted = tmp_path / "mounted"
    mounted.symlink_to(issue(tmp_path / "first", "first.test"))
    arguments = [*files_in(mounted), "--key-password", PASSWORD]
    replica = scripted("--shadows", "0", arguments=[*arguments, "--renew"])
    unrenewed = scripted("--shadows", "0", arguments=arguments)
    replica.wait_for("serving")
    unrenewed.wait_for("serving")
    with connect(replica) as old:
        assert name_on(old) == "first.test"

        # As the kubelet renews a secret.
        (tmp_path / "link").symlink_to(issue(tmp_path / "second", "second.test"))
        (tmp_path / "link").replace(mounted)
        replica.wait_until(lambda: name_now(replica) == "second.test", interval=0.2)

        # As a person does, one file after the other.
        third = issue(tmp_path / "third", "third.test")
        (mounted / "tls.key").write_bytes((third / "tls.key").read_bytes())
        replica.wait_for_log("the last certificate serves on")
        assert name_now(replica) == "second.test"
        (mounted / "tls.crt").write_bytes((third / "tls.crt").read_bytes())
        replica.wait_until(lambda: name_now(replica) == "third.test", interval=0.2)

        assert name_on(old) == "first.test"
    assert name_now(unrenewed) == "first.test"
    assert PASSWORD not in replica.log


@pytest.mark.parametrize("password", [[], ["--key-password", "a wrong one"]])
def test_a_key_that_does_not_open_ends_the_start_with_the_cause(scripted, tmp_path, password):
    replica = scripted(arguments=[*files_in(issue(tmp_path / "tls", "a.test")), *password])
    assert replica.process.wait(20) == 2
    assert "without its password" in replica.log
    assert "a wrong one" not in replica.log


@pytest.mark.parametrize(
    ("engine", "flags", "password"),
    [("vllm", [], None), ("sglang", ["--ssl-keyfile-password", PASSWORD], PASSWORD)],
)
def test_the_engines_flags_are_the_gateways_and_shape_no_engine(engine, flags, password):
    command = [engine, "serve", "m", "--ssl-certfile", "c", "--enable-ssl-refresh", *flags]
    service = plugin_for(command).describe(command)
    assert (service.endpoint.tls.is_renewed, service.endpoint.tls.key_password) == (True, password)
    assert list(service.engine_arguments) == ["m"]
    assert PASSWORD not in repr(service)


def test_a_reload_reads_the_certificate_again_or_leaves_the_last(scripted, tmp_path):
    (current := tmp_path / "current").symlink_to(issue(tmp_path / "first", "first.example"))
    replica = scripted(arguments=[*files_in(current), "--key-password", PASSWORD])
    replica.wait_for("parked")
    second = issue(tmp_path / "second", "second.example")
    for target, status, name in [(tmp_path / "nowhere", 1, "first"), (second, 0, "second")]:
        current.unlink()
        current.symlink_to(target)
        assert replica.reload().returncode == status
        with connect(replica) as connection:
            connection.connect()
            assert ("DNS", f"{name}.example") in connection.sock.getpeercert()["subjectAltName"]
