"""The gateway's side of TLS. A renewed certificate serves new connections, and ends none."""

import asyncio
import logging
import ssl
from contextlib import suppress
from pathlib import Path

from llm_recover.contract.plugin import Tls
from llm_recover.errors import UsageError
from llm_recover.gms.fingerprint import files_identity

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1


class Certificates:
    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._files = [Path(name) for name in (tls.certfile, tls.keyfile, tls.ca_certs) if name]
        self._loaded_files = ""
        with suppress(OSError):  # the load says it better
            self._loaded_files = files_identity(self._files)
        self.context = _load(tls)

    async def keep_renewing(self) -> None:
        """It looks, since a mounted secret is renewed by moving a link, which no watch follows."""
        complaint = None
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                await asyncio.to_thread(self.renew)
            except (UsageError, OSError) as error:  # such as a new key, before its certificate
                if str(error) != complaint:
                    logger.error("the last certificate serves on: %s", error)
                complaint = str(error)
            else:
                complaint = None

    def renew(self) -> None:
        files = files_identity(self._files)
        if files != self._loaded_files:
            self.context = _load(self._tls)
            self._loaded_files = files
            logger.info("renewed the certificate from %s", self._tls.certfile)


def _load(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without any password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.certfile, tls.keyfile, tls.key_password or "")
        context.verify_mode = ssl.VerifyMode(tls.cert_reqs)
        if tls.ca_certs:
            context.load_verify_locations(tls.ca_certs)
        if tls.ciphers:
            context.set_ciphers(tls.ciphers)
    except (OSError, ValueError) as error:
        files = ", ".join(filter(None, (tls.certfile, tls.keyfile, tls.ca_certs)))
        advice = (
            " (a damaged file, or a key without its password)" if "PEM lib" in str(error) else ""
        )
        raise UsageError(f"cannot set up TLS from {files}: {error}{advice}") from error
    return context
