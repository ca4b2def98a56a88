"""How hosts know each other: each proves that it has the key of one and the same certificate.

On a loopback address they may go without, and then each trusts only its own user. `cryptography` is
imported late, so that a replica on one host does not carry it.
"""

import datetime
import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from llm_recover.contract.hosts import Hosts, is_loopback
from llm_recover.errors import UsageError

REMEDY = "make one with `llm-recover peer-certificate PATH`, and copy it to every host"

_LIFETIME = datetime.timedelta(days=20 * 365)
_CLOCK_SLACK = datetime.timedelta(days=1)


@dataclass(frozen=True)
class Certificate:
    as_leader: ssl.SSLContext
    as_follower: ssl.SSLContext
    fingerprint: str
    expires: datetime.datetime


def certificate_for(hosts: Hosts, path: Path | None) -> Certificate | None:
    if path:
        return load(path)
    if not is_loopback(hosts.leader_host):
        raise UsageError(
            f"hosts that meet at {hosts.leader_address} need --recover-peer-certificate; {REMEDY}"
        )
    return None


def load(path: Path) -> Certificate:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization

    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        encoded = certificate.public_bytes(serialization.Encoding.DER)
        as_leader = _context(ssl.PROTOCOL_TLS_SERVER, path, encoded)
        as_follower = _context(ssl.PROTOCOL_TLS_CLIENT, path, encoded)
    except (ValueError, ssl.SSLError) as error:
        raise UsageError(
            f"the peer certificate {path} must hold a certificate and its key, as PEM and "
            f"without a password; {REMEDY}"
        ) from error
    except OSError as error:
        raise UsageError(
            f"cannot read the peer certificate {path}: {error.strerror}; {REMEDY}"
        ) from error
    begins = certificate.not_valid_before_utc
    expires = certificate.not_valid_after_utc
    if not begins <= datetime.datetime.now(datetime.UTC) < expires:
        raise UsageError(
            f"the peer certificate {path} holds only from {begins:%F} to {expires:%F}; {REMEDY}"
        )
    fingerprint = certificate.fingerprint(hashes.SHA256()).hex()[:16]
    return Certificate(as_leader, as_follower, fingerprint, expires)


def create(path: Path) -> None:
    """Only its owner can read it. It replaces no file."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=llm-recover peer")
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(certificate.public_bytes(pem) + secret)
    except OSError as error:
        raise UsageError(f"cannot create {path}: {error.strerror}") from error


def _context(protocol: int, path: Path, certificate: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    # The certificate itself is trusted, and not whoever has signed it.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    context.load_cert_chain(path, password="")
    return context
