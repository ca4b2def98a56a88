"""What this machine needs to be one of a replica's several hosts."""

import datetime
import os
import socket
import stat
from contextlib import closing
from pathlib import Path

from llm_recover.contract.hosts import is_loopback
from llm_recover.doctor.findings import Finding, advise, from_error, ok, warning
from llm_recover.errors import RecoverError
from llm_recover.supervisor.hosts import trust
from llm_recover.system import ports

_SOON = datetime.timedelta(days=90)
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def check_all(certificate: Path) -> list[Finding]:
    return [_check_certificate(certificate), _check_ports(), _check_own_name()]


def _check_certificate(path: Path) -> Finding:
    check = "peer certificate"
    try:
        certificate = trust.load(path)
    except RecoverError as error:
        return from_error(check, error)
    detail = f"{certificate.fingerprint}, as on every host; it holds until {certificate.expires:%F}"
    if path.stat().st_mode & stat.S_IROTH:
        return warning(check, f"{detail}; anybody can read its key", f"run `chmod o-r {path}`")
    lasts = certificate.expires - datetime.datetime.now(datetime.UTC) > _SOON
    return advise(check, detail, lasts, trust.REMEDY)


def _check_ports() -> Finding:
    try:
        with closing(ports.Block()):
            span = f"{ports.FIRST_PORTS.start} to {ports.FIRST_PORTS.stop - 1}"
            return ok("peer ports", f"the other hosts must reach a leader on the ports {span}")
    except RecoverError as error:
        return from_error("peer ports", error)


def _check_own_name() -> Finding:
    """Both engines use Gloo, which tells its peers the address that this name has."""
    check = "own address"
    if interface := os.environ.get(_GLOO_INTERFACE):
        return ok(check, f"that of {interface}")
    name = socket.gethostname()
    remedy = f"set {_GLOO_INTERFACE} to the interface on which the other hosts reach this one"
    try:
        address = str(socket.getaddrinfo(name, None)[0][4][0])
    except OSError:
        return warning(check, f"{name} has none", remedy)
    return advise(check, f"{name} is {address}", not is_loopback(address), remedy)
