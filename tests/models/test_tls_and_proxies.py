"""Trust, client certificates and proxies, against real servers on loopback."""

import base64
import logging
import pickle
import socket
import ssl
import traceback
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from company_network import Model, Quiet, issue, listening, proxy_to, server_context

import unmask
from unmask.engine.cluster import shipping
from unmask.engine.cluster.shared_pace import Pacers
from unmask.models.endpoints.credentials import without_keys
from unmask.models.loading import load_model

ROWS, SCORES = np.array([[0.5, 0.5]], np.float32), [[0, pytest.approx(-0.2)]]
PASSWORD, LOGIN, LOGIN_IN_URL = "open sesame", "auditor:s3cr3t/@word", "auditor:s3cr3t%2F%40word"
TRUSTING = {"ca_file": "authority.pem"}
CLIENT = TRUSTING | {"client_cert": "client.pem", "client_key": "client.key"}
LOCKED = TRUSTING | {"client_cert": "locked.pem", "client_key": "locked.key", "client_key_password": "${UNLOCK}"}
REFUSALS = (unmask.InputError, unmask.ServiceError)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority = issue(folder, "authority")
    for name in ("server", "client"):
        issue(folder, name, authority)
    issue(folder, "locked", authority, password=PASSWORD)
    issue(folder, "expired", authority, days_left=-1)
    issue(folder, "misnamed", authority, host="127.0.0.2")
    issue(folder, "stranger", issue(folder, "other"))
    (folder / "both.pem").write_text((folder / "client.key").read_text() + (folder / "client.pem").read_text())
    return folder


@pytest.fixture(autouse=True)
def environment(folder, monkeypatch):
    """The system trusts another authority. That also spares each test the reading of the real store."""
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "other.pem"))
    monkeypatch.setenv("UNLOCK", PASSWORD)


def described(folder, url, **settings):
    entries = {"url": f"{url}/v2/models/m/infer", "limits": {"backoff": 0}} | settings
    (file := folder / "endpoint.toml").write_text(tomli_w.dumps(entries))
    return file


def predict(folder, url, **settings):
    return load_model(described(folder, url, **settings)).predict(ROWS).tolist()


def refusal(folder, url, **settings):
    """The message, after checking that it is short, that the command prints all of it, and that it holds no secret."""
    with pytest.raises(REFUSALS) as caught:
        predict(folder, url, **settings)
    message = str(caught.value)
    assert len(message.replace(str(folder), "")) < 260
    assert without_keys(message.replace(str(folder), "")) == message.replace(str(folder), "")
    assert_no_secret("".join(traceback.format_exception(caught.value, limit=0)))
    return message


def assert_no_secret(text):
    assert [
        own for own in ("s3cr3t", "auditor", "sesame", base64.b64encode(LOGIN.encode()).decode()) if own in text
    ] == []


def with_login(proxy, login=LOGIN_IN_URL):
    return proxy.url.replace("//", f"//{login}@")


def test_the_systems_certificates_are_trusted_unless_ca_file_replaces_them(folder, monkeypatch):
    with listening(Model, server_context(folder)) as server:
        assert predict(folder, server.url, **TRUSTING) == SCORES
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))
        assert predict(folder, server.url) == SCORES
        assert "not trusted" in refusal(folder, server.url, ca_file="other.pem")


@pytest.mark.parametrize(
    ("name", "settings", "cause", "mend"),
    [
        ("server", {}, "unable to get local issuer", "set ca_file"),
        ("expired", TRUSTING, "has expired", "renewed"),
        ("misnamed", TRUSTING, "mismatch", "name in url"),
    ],
)
def test_an_untrusted_server_is_asked_once(name, settings, cause, mend, folder):
    with listening(Model, server_context(folder, name)) as server:
        message = refusal(folder, server.url, **settings)
    assert (cause in message, mend in message, server.connections, server.seen) == (True, True, 1, [])


def test_a_server_without_tls_is_asked_once(folder):
    class Plain(Quiet):
        def handle(self):
            self.connection.recv(1 << 16)
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with listening(Plain, None) as server:
        assert "does not speak TLS" in refusal(folder, server.url.replace("http", "https"))
    assert server.connections == 1


@pytest.mark.parametrize("settings", [CLIENT, LOCKED, TRUSTING | {"client_cert": "${BOTH}"}])
def test_the_client_shows_its_certificate(settings, folder, monkeypatch):
    monkeypatch.setenv("BOTH", str(folder / "both.pem"))
    with listening(Model, server_context(folder, clients="authority")) as server:
        assert predict(folder, server.url, **settings) == SCORES


@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("name", [None, "stranger", "expired"])
def test_a_missing_or_wrong_client_certificate_is_tried_once(name, newest, folder):
    settings = {"client_cert": f"{name}.pem", "client_key": f"{name}.key"} if name else {}
    with listening(Model, server_context(folder, clients="authority", newest=newest)) as server:
        message = refusal(folder, server.url, **TRUSTING, **settings)
    assert ("client_cert" in message, "refuses the client's" in message, server.connections) == (True, bool(name), 1)


def test_a_server_that_only_hangs_up_may_want_a_certificate(folder):
    class HangsUp(Quiet):
        def do_GET(self):
            self.close_connection = True

    with listening(HangsUp, server_context(folder)) as server:
        assert "and client_cert" in refusal(folder, server.url, **TRUSTING, limits={"retries": 1, "backoff": 0})
    assert server.connections == 2


def test_the_page_by_which_nginx_asks_for_a_certificate_is_no_rejection_of_the_row(folder):
    class Nginx(Quiet):
        def do_GET(self):
            self.send(400, b"<html>\r\n<head><title>400 No required SSL certificate was sent</title></head>")

    with listening(Nginx, server_context(folder)) as server:
        assert "set client_cert" in refusal(folder, server.url, **TRUSTING, reply={"reject_status": [400]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (LOCKED | {"client_key_password": "wrong sesame"}, "check client_key_password"),
        (LOCKED | {"client_key_password": "sesame" * 200}, "check client_key_password"),
        (LOCKED | {"client_key_password": ""}, "is encrypted: set client_key_password"),
        (LOCKED | {"client_key_password": "${NEVER_SET}"}, "variable NEVER_SET"),
        (LOCKED | {"client_cert": "client.pem"}, "does not belong"),
        (CLIENT | {"client_key": "server.key"}, "does not belong"),
        (CLIENT | {"client_key": "absent.key"}, "client_key cannot be read (No such file"),
        (CLIENT | {"client_key": "-----BEGIN PRIVATE KEY-----\ns3cr3t"}, "client_key cannot be read"),
        (CLIENT | {"client_cert": "."}, "client_cert cannot be read"),
        ({"client_cert": "client.pem"}, "or the key in client_key"),
        ({"client_key": "client.key"}, "client_key goes with client_cert"),
        ({"ca_file": "client.key"}, "ca_file cannot be read"),
        ({"headers": {"client_key_password": PASSWORD}}, "move client_key_password above"),
        ({"proxy": f"socks5://{LOGIN_IN_URL}@127.0.0.1:1"}, "proxy is no address"),
        ({"proxy": f"http://{LOGIN}@127.0.0.1:1"}, "percent-encode"),
        ({"proxy": "http://127.0.0.1:1/s3cr3t@127.0.0.1:1"}, "percent-encode"),
    ],
)
def test_a_mistake_in_the_settings_is_named_before_any_connection(settings, message, folder):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        assert message in refusal(folder, f"https://127.0.0.1:{unused.getsockname()[1]}", **settings)
        unused.setblocking(False)
        with pytest.raises(BlockingIOError):
            unused.accept()


def test_a_port_that_is_too_large_is_not_wrapped_round(folder):
    with listening(Model, None) as server:
        assert "port in the endpoint's proxy" in refusal(
            folder, server.url, proxy=f"http://127.0.0.1:{server.server_port + 65536}"
        )
    assert server.connections == 0


def test_a_client_certificate_needs_https(folder):
    with listening(Model, None) as server:
        assert "start the url with https://" in refusal(folder, server.url, **CLIENT)


@pytest.mark.parametrize("proxy_has_tls", [False, True])
@pytest.mark.parametrize("server_has_tls", [False, True])
def test_rows_and_metadata_go_through_the_proxy(server_has_tls, proxy_has_tls, folder, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    with (
        listening(Model, server_context(folder, clients="authority") if server_has_tls else None) as server,
        listening(proxy_to(server, LOGIN), server_context(folder) if proxy_has_tls else None) as proxy,
    ):
        settings = CLIENT if server_has_tls else TRUSTING
        assert predict(folder, server.url, proxy=with_login(proxy), **settings) == SCORES
    if server_has_tls:
        assert proxy.seen == [f"CONNECT 127.0.0.1:{server.server_port}"]
    else:
        assert (proxy.seen[0], len(proxy.seen)) == (f"GET {server.url}/v2/models/m", len(server.seen))
    assert server.connections == proxy.connections
    assert not any("Proxy-Authorization" in request.headers for request in server.seen)


def test_the_environment_names_no_proxy_for_https(folder, monkeypatch):
    with listening(Model, server_context(folder)) as server, listening(proxy_to(server), None) as proxy:
        for variable, value in {"https_proxy": proxy.url, "all_proxy": proxy.url, "no_proxy": ""}.items():
            monkeypatch.setenv(variable, value)
        assert predict(folder, server.url, **TRUSTING) == SCORES
    assert proxy.connections == 0


@pytest.mark.parametrize(
    ("has_tls", "behaviour", "message", "attempts"),
    [
        (True, {"login": "other:login"}, "the proxy wants a login", 1),
        (False, {"login": "other:login"}, "the proxy wants a login", 1),
        (True, {"status": 403}, "the proxy refuses to connect to the endpoint (status 403 Forbidden): check proxy", 1),
        (False, {"status": 403}, "and proxy, since the refusal may be its own", 2),  # the first asks for metadata
        (True, {"status": 502}, "status 502 Bad Gateway from the proxy: check proxy", 6),
    ],
)
def test_a_refusing_proxy_is_named_without_its_login(has_tls, behaviour, message, attempts, folder, caplog):
    caplog.set_level(logging.DEBUG)
    with (
        listening(Model, server_context(folder) if has_tls else None) as server,
        listening(proxy_to(server, **behaviour), None) as proxy,
    ):
        request = {"request": {}} if has_tls else {"preset": "tensorflow-serving"}
        assert message in refusal(folder, server.url, proxy=with_login(proxy), **TRUSTING, **request)
    assert (len(proxy.seen), server.connections) == (attempts, 0)
    assert_no_secret(caplog.text)


def test_a_proxy_that_is_down_is_waited_for_only_once_it_has_worked(folder):
    with listening(Model, None) as server:
        with listening(proxy_to(server), None) as proxy:
            model = load_model(described(folder, server.url, proxy=proxy.url))
        with pytest.raises(unmask.ServiceError, match=r"failed 6 times.*the proxy is up"):
            model.predict(ROWS)
        assert refusal(folder, server.url, proxy=with_login(proxy)).startswith(
            "no connection is made through the proxy"
        )


def test_an_untrusted_proxy_gets_no_login(folder):
    with (
        listening(Model, server_context(folder)) as server,
        listening(proxy_to(server), server_context(folder, "stranger")) as proxy,
    ):
        assert "or its proxy is not trusted" in refusal(folder, server.url, proxy=with_login(proxy), **TRUSTING)
    assert (proxy.connections, proxy.seen) == (1, [])


def test_a_pickled_endpoint_connects_with_the_secrets_of_its_own_environment(folder, monkeypatch):
    with (
        listening(Model, server_context(folder, clients="authority")) as server,
        listening(proxy_to(server, LOGIN), None) as proxy,
    ):
        monkeypatch.setenv("WAY_OUT", with_login(proxy))
        payload = pickle.dumps(load_model(described(folder, server.url, proxy="${WAY_OUT}", **LOCKED)))
        assert pickle.loads(payload).predict(ROWS).tolist() == SCORES
    assert proxy.connections == 2
    assert_no_secret(payload.decode("latin-1"))
    assert b"PRIVATE KEY" not in payload


@pytest.mark.long
def test_a_worker_of_ray_shows_the_certificate_and_takes_the_proxy(folder, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with (
        listening(Model, server_context(folder, clients="authority")) as server,
        listening(proxy_to(server, LOGIN), None) as proxy,
        closing(Pacers()) as pacers,
    ):
        monkeypatch.setenv("WAY_OUT", with_login(proxy))
        payload = shipping.packed(load_model(described(folder, server.url, proxy="${WAY_OUT}", **LOCKED)), pacers)
        with ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=200 << 20):
            ask = ray.remote(lambda payload, rows: pickle.loads(payload).predict(rows).tolist())
            assert ray.get(ask.remote(payload, ROWS)) == SCORES
    assert proxy.connections == 2


@pytest.mark.slow
def test_an_audit_resumes_with_another_certificate_and_a_proxy(command, folder, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    np.savez("data.npz", x=ROWS, y=[0])
    with (
        listening(Model, server_context(folder, clients="authority")) as server,
        listening(proxy_to(server, LOGIN), None) as proxy,
    ):
        arguments = ["data.npz", "--eps", "0.11", "--max-queries", "100", "--out", "out"]
        file = described(folder, server.url, **CLIENT)
        digest = load_model(file).digest
        assert command("audit", str(file), *arguments, "--daily-cap", "12")[0] == 3
        described(folder, server.url, proxy=with_login(proxy), **LOCKED)
        status, printed, errors = command("audit", str(file), *arguments)
        assert load_model(file).digest == digest
    assert (status, unmask.Report.load("out").counts.broken) == (0, 1)
    written = "".join(path.read_text(errors="ignore") for path in Path("out").rglob("*.*"))
    assert_no_secret(printed + errors + written + caplog.text)
