"""The HTTP client that an endpoint file asks for, with its certificates and its proxy."""

import ssl
from collections.abc import Mapping
from pathlib import Path

import httpx

from unmask.errors import InputError
from unmask.models.endpoints.endpoint_file import EndpointFile
from unmask.models.endpoints.secrets import Secrets
from unmask.models.endpoints.tls import load_client_certificate, trusting

LAST_PORT = 65535


def address(text: str, setting: str) -> httpx.URL:
    """The URL that a setting gives. A refusal does not quote it, since it may hold a login."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        mend = "start it with http:// or https://, and percent-encode any password"
        raise InputError(f"the endpoint's {setting} is no address: {mend}")
    if not 0 <= (url.port or 0) <= LAST_PORT:  # the system would wrap it round to another port
        raise InputError(f"the port in the endpoint's {setting} is not between 1 and {LAST_PORT}: mend it")
    return url


def client_for(file: EndpointFile, folder: Path, headers: Mapping[str, str], secrets: Secrets) -> httpx.Client:
    return httpx.Client(
        headers={"Accept-Encoding": "identity", **headers},  # so that a reply's size is known as it is read
        timeout=file.limits.timeout,
        verify=_context(file, folder, secrets),
        proxy=_proxy(file, folder, secrets),
        follow_redirects=False,
        trust_env=False,  # a proxy that the file does not name would be another address
    )


def _context(file: EndpointFile, folder: Path, secrets: Secrets) -> ssl.SSLContext:
    context = trusting(_path(file.ca_file, folder))
    if certificate := _path(file.client_cert, folder):
        password = secrets.filled(file.client_key_password)
        load_client_certificate(context, certificate, _path(file.client_key, folder), password)
    return context


def _proxy(file: EndpointFile, folder: Path, secrets: Secrets) -> httpx.Proxy | None:
    if not file.proxy:
        return None
    url = address(secrets.filled(file.proxy), "proxy")
    if url.raw_path != b"/" or url.fragment:  # as when a password holds a slash, and its start is taken for the port
        raise InputError("the endpoint's proxy has more than a login, a host and a port: percent-encode any password")
    secrets.note_sent(url, {}, {})
    # The proxy has a context of its own, since the client's certificate is meant for the endpoint alone.
    return httpx.Proxy(url, ssl_context=trusting(_path(file.ca_file, folder)) if url.scheme == "https" else None)


def _path(setting: str | None, folder: Path) -> Path | None:
    """No path is sent, so none is hidden in the service's words, which would lose a word such as "certificate"."""
    return folder / Secrets().filled(setting) if setting else None
