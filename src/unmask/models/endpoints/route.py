"""What can fail on the way to a model, in TLS, at a proxy or at a gate: its cause and mend, and if a retry may pass."""

import re
import ssl
from dataclasses import dataclass
from typing import NamedTuple

import httpx

from unmask.errors import ServiceError, first_line
from unmask.models.endpoints.secrets import Secrets

TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
CHECK_SERVICE = "check that it is up, and that it takes such rows"

_PROXY_LOGIN = "the proxy wants a login, or another one (status 407): give it in proxy, before an @ and the host"
_CERTIFICATE_ALERT = re.compile("ALERT_.*(?:CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED|DECRYPT_ERROR)")
_CERTIFICATE_PAGE = re.compile(b"<title>[^<]*(?:No required SSL certificate|The SSL certificate error)")  # of nginx
_TOKEN_REFUSED = b"Token Authorization failed"  # TorchServe says so with status 400, as if the rows were at fault
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")
_OTHER_HOST = (62, 64)  # OpenSSL's codes for a certificate of another name or address
_OUT_OF_DATE = (9, 10)  # and for one that is not yet or no longer valid


class Fault(NamedTuple):
    """A failure that is worth a retry."""

    cause: str
    mend: str = CHECK_SERVICE


@dataclass
class Route:
    secrets: Secrets
    is_encrypted: bool
    has_certificate: bool  # of the client
    has_proxy: bool
    has_worked: bool = False  # a reply has come this way

    def check_reply(self, status: int, contents: bytes) -> None:
        """Raise for a reply that comes from a gate before the model, and so says nothing about the rows."""
        if status == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
            raise ServiceError(_PROXY_LOGIN)
        if status >= 400 and _CERTIFICATE_PAGE.search(contents):
            raise self._certificate_refused(f"status {status}")
        if status == httpx.codes.BAD_REQUEST and _TOKEN_REFUSED in contents:
            raise ServiceError("the endpoint refuses the token, which may have expired (status 400): check the headers")
        self.has_worked = True

    def fault(self, error: httpx.HTTPError) -> Fault:
        """Describe an error that is worth a retry, and raise for any other."""
        if isinstance(error, httpx.ProxyError):
            return _tunnel_fault(int(str(error).split()[0]))  # the words after the status may echo the login
        if (tls_error := _tls_error(error)) is not None:
            self._check_tls(tls_error)
        cause = self.secrets.out_of_message(first_line(error))
        if self.has_proxy and tls_error is None and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            if not self.has_worked:
                raise ServiceError(f"no connection is made through the proxy ({cause}): check proxy")
            return Fault(cause, "check that the proxy is up")
        if self.is_encrypted and not self.has_worked and _is_hang_up(error, tls_error):
            return Fault(cause, "check that it is up, and client_cert, since a server may hang up for want of it")
        return Fault(cause)

    def _check_tls(self, error: ssl.SSLError) -> None:
        peer = "the endpoint or its proxy" if self.has_proxy else "the endpoint"
        settings = "url and proxy" if self.has_proxy else "url"
        if isinstance(error, ssl.SSLCertVerificationError):
            cause = self.secrets.out_of_message(error.verify_message).rstrip(".")
            mends = {
                **dict.fromkeys(_OTHER_HOST, f"check the host's name in {settings}"),
                **dict.fromkeys(_OUT_OF_DATE, "have it renewed, or check this machine's clock"),
            }
            mend = mends.get(error.verify_code, "set ca_file to the certificate of the authority that signed it")
            raise ServiceError(f"the certificate of {peer} is not trusted ({cause}): {mend}")
        reason = getattr(error, "reason", None) or ""
        words = reason.lower().replace("_", " ")
        if _CERTIFICATE_ALERT.search(reason):
            raise self._certificate_refused(words)
        if self.has_worked:
            return
        if reason in _NOT_TLS:
            raise ServiceError(f"{peer} does not speak TLS on this port: check the scheme and the port in {settings}")
        if reason.endswith("ALERT_HANDSHAKE_FAILURE"):  # all that TLS 1.2 says of a missing certificate
            raise ServiceError(f"{peer} refuses the handshake, often for want of a certificate: check client_cert")
        if reason.endswith(("ALERT_PROTOCOL_VERSION", "UNSUPPORTED_PROTOCOL")):
            raise ServiceError(f"{peer} has no version of TLS that is still accepted: have it offer 1.2 or later")

    def _certificate_refused(self, sign: str) -> ServiceError:
        if self.has_certificate:
            mend = "set client_cert to one that is in date, from an authority that the service trusts"
            return ServiceError(f"the endpoint refuses the client's certificate ({sign}): {mend}")
        return ServiceError(f"the endpoint wants a client certificate ({sign}): set client_cert and client_key")


def status_text(code: int) -> str:
    return f"status {code} {httpx.codes.get_reason_phrase(code)}".strip()


def _tunnel_fault(status: int) -> Fault:
    if status == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
        raise ServiceError(_PROXY_LOGIN)
    mend = "check proxy, and that it may reach the host and port in url"
    if status not in TRANSIENT_STATUSES:
        raise ServiceError(f"the proxy refuses to connect to the endpoint ({status_text(status)}): {mend}")
    return Fault(f"{status_text(status)} from the proxy", mend)


def _tls_error(error: BaseException | None) -> ssl.SSLError | None:
    """The error of TLS that HTTPX has wrapped in its own, if any."""
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error


def _is_hang_up(error: httpx.HTTPError, tls_error: ssl.SSLError | None) -> bool:
    return tls_error is not None or isinstance(error, httpx.ReadError | httpx.RemoteProtocolError)
