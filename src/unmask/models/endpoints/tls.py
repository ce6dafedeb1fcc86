"""The certificates that a connection trusts, and the one that it shows."""

import ssl
from pathlib import Path

import truststore

from unmask.errors import InputError, refuse_on_error

_MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


def trusting(ca_file: Path | None) -> ssl.SSLContext:
    """A context that trusts only this file, or else the operating system's store."""
    if ca_file is not None:
        with refuse_on_error("ca_file cannot be read", "name a file of certificates in PEM form", OSError, ValueError):
            return ssl.create_default_context(cafile=ca_file)
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Python by itself does not know the keychain of macOS
    context.set_default_verify_paths()  # so that SSL_CERT_FILE counts on macOS and Windows too
    return context


def load_client_certificate(context: ssl.SSLContext, certificate: Path, key: Path | None, password: str | None) -> None:
    for setting, path in (("client_cert", certificate), ("client_key", key)):
        if path is not None:
            _check_readable(setting, path)
    is_encrypted = False

    def give_password() -> str:
        """Without this function, OpenSSL would ask on the terminal."""
        nonlocal is_encrypted
        is_encrypted = True
        if not password:
            raise InputError("the client's key is encrypted: set client_key_password")
        return password

    try:
        context.load_cert_chain(certificate, key, give_password)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(_why_not_loaded(error, is_encrypted)) from None


def _check_readable(setting: str, path: Path) -> None:
    """OpenSSL would not say which file it is. The path is not quoted, since a key may have been pasted in its place."""
    try:
        path.open("rb").close()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "no path")
        raise InputError(f"{setting} cannot be read ({cause}): give its path from the endpoint file's folder") from None


def _why_not_loaded(error: Exception, is_encrypted: bool) -> str:
    if getattr(error, "reason", None) in _MISMATCHES:
        return "the client's key does not belong to its certificate: set client_key to the key of client_cert"
    if is_encrypted:
        return "the password does not open the client's key, which is encrypted: check client_key_password"
    return (
        "the client's certificate or its key is not found in PEM form: put both in client_cert, or the key in "
        "client_key"
    )
