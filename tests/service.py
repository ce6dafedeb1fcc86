"""A real HTTP server on loopback, and the file that describes it."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

TENSORS = """
[request]
format = "tensor"
field = "instances"
batch = 64
[reply]
scores = "predictions"
"""


def r(rows):
    return [[0, 0.8 - first - second] for first, second in rows]


def tensors(request):
    return {"predictions": r(request.json["instances"])}


@contextmanager
def serving(answer, folder, description=TENSORS, *, path="/predict", limits="backoff = 0", metadata=None):
    """`answer(request)` gives JSON, or (status, headers, body). Yields the endpoint file and the requests so far.

    `metadata` has the JSON that a GET finds at each path.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            parsed = json.loads(body) if "json" in self.headers["Content-Type"] else None
            request = SimpleNamespace(
                body=body, json=parsed, headers=self.headers, path=self.path, number=len(seen), time=time.monotonic()
            )
            seen.append(request)
            self.send(answer(request))

        def do_GET(self):
            self.send((metadata or {}).get(urlsplit(self.path).path, (404, {}, b"")))

        def send(self, reply):
            status, headers, contents = reply if isinstance(reply, tuple) else (200, {}, json.dumps(reply).encode())
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(contents), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(contents)

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, file = f"http://127.0.0.1:{server.server_port}{path}", folder / f"endpoint-{server.server_port}.toml"
    file.write_text(f'url = "{url}"\n{description}\n[limits]\n{limits}\n')
    try:
        yield SimpleNamespace(file=str(file), url=url, seen=seen)
    finally:
        server.shutdown()
        server.server_close()
