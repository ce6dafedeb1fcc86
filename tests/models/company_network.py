"""Certificates, a server that speaks TLS and a proxy, all on loopback."""

import base64
import json
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from service import r

PEM = serialization.Encoding.PEM


def issue(folder, name, issuer=None, *, host="127.0.0.1", days_left=1, password=None):
    """Write NAME.pem and NAME.key. Without an issuer, it is the certificate of an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer = issuer or SimpleNamespace(subject=subject, key=key)
    uses = x509.KeyUsage(True, False, False, False, False, issuer is None, False, False, False)  # to sign, and to issue
    certificate = (
        x509.CertificateBuilder(signer.subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(2))
        .not_valid_after(now + timedelta(days_left))
        .add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
        .add_extension(uses, critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.key.public_key()), critical=False)
        .sign(signer.key, hashes.SHA256())
    )
    lock = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(PEM))
    (folder / f"{name}.key").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, lock))
    return SimpleNamespace(subject=subject, key=key)


def server_context(folder, name="server", *, clients=None, newest=ssl.TLSVersion.TLSv1_3):
    """`clients` names the authority whose certificates it demands."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / f"{name}.pem", folder / f"{name}.key")
    context.maximum_version = newest
    if clients:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(folder / f"{clients}.pem")
    return context


class Quiet(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def send(self, status, contents=b"", reason=None):
        self.send_response(status, reason)
        self.send_header("Content-Length", len(contents))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(contents)

    def log_message(self, *arguments):
        pass


@contextmanager
def listening(handler, context):
    """Yields the server, with its `url`, a count of its `connections` and the requests that it has `seen`."""

    class Server(ThreadingHTTPServer):
        connections = 0

        def finish_request(self, connection, client):
            self.connections += 1
            with suppress(OSError):
                if context is None:
                    return super().finish_request(connection, client)
                with context.wrap_socket(connection.dup(), server_side=True) as secured:
                    return super().finish_request(secured, client)
            with suppress(OSError):  # closing with unread data would reset the connection before the alert is read
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(1 << 16):
                    pass
            return None

    server = Server(("127.0.0.1", 0), handler)
    server.seen, server.url = [], f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Model(Quiet):
    """It speaks the Open Inference Protocol."""

    def do_GET(self):
        self.server.seen.append(self)
        self.send(200, json.dumps({"inputs": [{"name": "declared", "datatype": "FP32", "shape": [-1, 2]}]}).encode())

    def do_POST(self):
        self.server.seen.append(self)
        (given,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        assert given["name"] == "declared"
        scores = r(zip(given["data"][::2], given["data"][1::2], strict=True))
        output = {"name": "scores", "shape": [len(scores), 2], "data": scores}
        self.send(200, json.dumps({"outputs": [output]}).encode())


def proxy_to(server, login=None, status=200):
    """The handler of a proxy that leads to this server alone. It quotes any login that it refuses."""

    class Proxy(Quiet):
        def admits(self):
            given = self.headers.get("Proxy-Authorization", "").removeprefix("Basic ")
            self.server.seen.append(f"{self.command} {self.path}")
            sent = base64.b64decode(given).decode()
            verdict = 407 if login not in (None, sent) else status
            if verdict != 200:
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send(verdict, f"not for {sent} ({given})".encode(), f"Not for {sent}")
            return verdict == 200

        def do_CONNECT(self):
            if self.admits():
                self.send_response(200)
                self.end_headers()
                self.relay(b"")

        def do_POST(self):
            if self.admits():
                del self.headers["Proxy-Authorization"], self.headers["Connection"]
                lines = [f"{self.command} {urlsplit(self.path).path} HTTP/1.1", "Connection: close"]
                lines += [f"{name}: {value}" for name, value in self.headers.items()]
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.relay("\r\n".join([*lines, "", ""]).encode() + body)

        do_GET = do_POST

        def relay(self, first):
            self.close_connection = True
            with socket.create_connection(server.server_address) as onward:
                onward.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                onward.sendall(first)
                other = {self.connection: onward, onward: self.connection}
                while contents := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(contents)

    return Proxy
