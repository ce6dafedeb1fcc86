"""Send requests to one server, with a rate limit, time-outs, retries and Retry-After."""

import json
import time
import weakref
import zlib
from collections.abc import Callable, Collection
from datetime import UTC
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import httpx
from tenacity import Retrying, retry_if_result, stop_after_attempt

from unmask.errors import InputError, RequestRefused, ServiceError
from unmask.models.endpoints.api import Received
from unmask.models.endpoints.client import address, client_for
from unmask.models.endpoints.endpoint_file import EndpointFile
from unmask.models.endpoints.error_text import quoted_body
from unmask.models.endpoints.pace import Pace
from unmask.models.endpoints.route import TRANSIENT_STATUSES, Fault, Route, status_text
from unmask.models.endpoints.secrets import Secrets

REFUSING_STATUSES = {400, 413, 422}  # the server is up, but will not take these rows
NO_METADATA = {*range(300, 600)} - TRANSIENT_STATUSES | {500}

_MENDS = {
    **dict.fromkeys((401, 403), "check the key or token that the url or the headers give"),
    **dict.fromkeys((404, 405), "check the url, and the model's name in it"),
    413: "send fewer rows at once, with batch_size (--batch-size) or request.batch",
    415: "check request.format, request.send and request.image_type",
}
_USUAL_MEND = (
    "check the rows' shape, and request.columns or the rest of [request] in an endpoint file. If this is how the "
    "service rejects a row, list the status in reply.reject_status"
)


class Refusal(RequestRefused):
    """A refusal with its parts. `failure` has the status and the service's own words."""

    def __init__(self, status: int, failure: str, mend: str) -> None:
        super().__init__(f"the endpoint answers with {failure}: {mend}")
        self.status, self.failure = status, failure

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestRefused, self.args


class Transport:
    def __init__(self, file: EndpointFile, folder: Path, pace: Pace | None = None) -> None:
        self.file, self.folder, self.limits = file, folder, file.limits
        self.pace = pace or Pace(file.limits.rate)
        self.secrets = Secrets()
        url, headers, self.extra = self.secrets.filled([file.url, file.headers, file.request.extra])
        self.url = address(url, "url")
        if file.client_cert and self.url.scheme != "https":
            raise InputError("client_cert is shown only over TLS: start the url with https://")
        if bad := [name for name, value in headers.items() if not ((name + value).isascii() and value.isprintable())]:
            raise InputError(f"header {bad[0]} holds a line break or a letter outside ASCII: remove it")
        self.secrets.note_sent(self.url, headers, self.extra)
        self.client = client_for(file, folder, headers, self.secrets)
        self.route = Route(
            self.secrets,
            is_encrypted=self.url.scheme == "https",
            has_certificate=bool(file.client_cert),
            has_proxy=bool(file.proxy),
        )
        weakref.finalize(self, self.client.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker connects for itself, with the secrets of its own environment and its own certificate files."""
        return Transport, (self.file, self.folder, self.pace if self.limits.rate else None)

    def metadata(self, path: str) -> dict[str, Any]:
        """The JSON object at another path of the same server, if any: a gateway may let only predictions through."""
        received = self._send({"method": "GET", "url": self.url.copy_with(path=path)}, NO_METADATA, (), lambda: None)
        try:
            return dict(json.loads(received.contents)) if received else {}
        except (TypeError, ValueError, RecursionError):
            return {}

    def post(self, body: dict[str, Any], on_retry: Callable[[], None], *, trial: bool) -> Received | None:
        """The reply, or None for a status that rejects the row. `on_retry` may refuse a retry by raising.

        A `trial` asks in a way that the server may not know, so the statuses 415 and 500 are taken for refusals.
        """
        request = {"method": "POST", "url": self.url, **body}
        return self._send(request, self.file.reply.reject_status, (415, 500) if trial else (), on_retry)

    def _send(
        self, request: dict[str, Any], expected: Collection[int], final: Collection[int], on_retry: Callable[[], None]
    ) -> Received | None:
        limits, attempts = self.limits, self.limits.retries + 1
        retrying = Retrying(
            retry=retry_if_result(lambda outcome: isinstance(outcome, Fault)),
            stop=stop_after_attempt(attempts),
            wait=lambda state: min(limits.backoff * 2 ** min(state.attempt_number - 1, 30), limits.longest_wait),
            before_sleep=lambda _: on_retry(),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        if isinstance(outcome := retrying(self._attempt, request, expected, final), Fault):
            raise ServiceError(f"the endpoint failed {attempts} times, last with {outcome.cause}: {outcome.mend}")
        return outcome

    def _attempt(
        self, request: dict[str, Any], expected: Collection[int], final: Collection[int]
    ) -> Received | Fault | None:
        """Send one request."""
        self.pace.wait_for_turn()
        try:
            response, contents = self._exchange(request)
        except httpx.HTTPError as error:
            try:
                return self.route.fault(error)
            except ServiceError as lasting:
                raise lasting from None  # the error's own words may hold a secret
        self.route.check_reply(response.status_code, contents)
        if response.status_code in expected:
            return None
        if response.is_success:
            return Received(contents, response.headers)
        failure, wait = self._transient_failure(response.status_code, contents, final), _retry_after(response)
        if wait > self.limits.longest_wait:
            raise ServiceError(
                f"the endpoint asks for a wait of {wait:.0f} s with {failure}: raise limits.longest_wait"
            )
        self.pace.hold(wait)
        return Fault(failure)

    def _exchange(self, request: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        deadline, contents = time.monotonic() + self.limits.timeout, bytearray()
        with self.secrets.out_of_logs(), self.client.stream(**request) as response:
            for chunk in response.iter_raw():
                contents += chunk
                self._check_size(contents)
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply did not end in time")
        if response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
            return response, self._unpacked(bytes(contents))
        return response, bytes(contents)

    def _unpacked(self, contents: bytes) -> bytes:
        """HTTPX would unpack a piece of any size, and through any number of layers."""
        most_bytes = int(min(1e6 * self.limits.reply_megabytes, 1 << 62))
        try:
            unpacked = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(contents, most_bytes + 1)  # either header
        except zlib.error as error:
            raise httpx.DecodingError(str(error)) from None
        self._check_size(unpacked)
        return unpacked

    def _check_size(self, contents: bytes | bytearray) -> None:
        if len(contents) > 1e6 * self.limits.reply_megabytes:
            raise ServiceError(f"a reply is over {self.limits.reply_megabytes:g} MB: raise limits.reply_megabytes")

    def _transient_failure(self, code: int, contents: bytes, final: Collection[int]) -> str:
        """Describe a status that is worth a retry, and raise for any other."""
        status = status_text(code)
        if 300 <= code < 400:
            raise ServiceError(f"the endpoint redirects ({status}), which is never followed: give the final address")
        failure = status + quoted_body(contents, self.secrets)
        if code in TRANSIENT_STATUSES and code not in final:
            return failure
        mend = _MENDS.get(code, _USUAL_MEND)
        if code == httpx.codes.FORBIDDEN and self.route.has_proxy and not self.route.is_encrypted:
            mend += ", and proxy, since the refusal may be its own"
        if code in (*REFUSING_STATUSES, *final):
            raise Refusal(code, failure, mend)
        raise ServiceError(f"the endpoint answers with {failure}: {mend}")


def _retry_after(response: httpx.Response) -> float:
    """The Retry-After header in seconds, from a number or a date (RFC 9110, section 10.2.3)."""
    text = response.headers.get("Retry-After", "0").strip()
    try:
        if text[:1].isdigit():
            return float(text)
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()  # asctime has no zone, and means GMT
    except (ValueError, OverflowError):
        return 0.0
