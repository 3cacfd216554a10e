"""What a failed connection means, in the same words for every service."""

from __future__ import annotations

import re
import ssl

from leaderlib.errors import ConfigError, Unavailable

CHECK_TLS = "if this lasts, check whether it uses TLS"
"""Servers hang up without a word on a client that is wrong about TLS, but so does any server that is stopping."""


def unreachable(server: str, *errors: BaseException) -> Unavailable:
    """`server` reads like "etcd at a:2379, b:2379"."""
    return Unavailable(f"cannot reach {server} ({', '.join(dict.fromkeys(map(reason, errors)))})")


def reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, ssl.SSLEOFError):
        return f"the server closed the connection; {CHECK_TLS}"
    text = getattr(error, "strerror", None) or str(error)
    return re.sub("^[A-Z](?=[a-z]+\\b)", lambda letter: letter[0].lower(), text)


def tls_refusal(server: str, error: BaseException, *, source: str = "") -> ConfigError | None:
    """The error for a TLS failure that trying again will not mend. `source` names the files' place, if not the URL."""
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = error.verify_message.rstrip(".")
        cure = f"give the CA that signed it {source or 'with ?ca='}"
        if "mismatch" in cause:
            cure = "use a host name that it lists"
        return ConfigError(f"{server} shows a certificate that fails verification ({cause}): {cure}")
    code = (getattr(error, "reason", None) or "") if isinstance(error, ssl.SSLError) else ""
    if code in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL"):
        return ConfigError(f"{server} does not speak TLS: check the scheme and the port")
    if re.search("CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE", code):
        return ConfigError(
            f"{server} refused the TLS handshake ({code.lower().replace('_', ' ')}): "
            f"give a client certificate that it trusts {source or 'with ?cert=&key='}"
        )
    return None
