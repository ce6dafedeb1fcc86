"""Send requests to one server, with a rate limit, time-outs, retries and Retry-After."""

import json
import ssl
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

from unmask.errors import InputError, RequestRefused, ServiceError, first_line, refuse_on_error
from unmask.models.endpoints.api import Received
from unmask.models.endpoints.endpoint_file import EndpointFile
from unmask.models.endpoints.error_text import quoted_body
from unmask.models.endpoints.pace import Pace
from unmask.models.endpoints.secrets import Secrets

TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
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
        address, headers, self.extra = self.secrets.filled([file.url.strip(), file.headers, file.request.extra])
        try:
            self.url = httpx.URL(address)
        except httpx.InvalidURL:
            self.url = httpx.URL()
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise InputError(
                "the endpoint's url is no address: start it with http:// or https://, and percent-encode any password"
            )
        if bad := [name for name, value in headers.items() if not ((name + value).isascii() and value.isprintable())]:
            raise InputError(f"header {bad[0]} holds a line break or a letter outside ASCII: remove it")
        self.secrets.note_sent(self.url, headers, self.extra)
        with refuse_on_error("ca_file cannot be read", "name a file of certificates in PEM form", OSError):
            trusted = ssl.create_default_context(cafile=file.ca_file and folder / file.ca_file)
        self.client = httpx.Client(
            headers={"Accept-Encoding": "identity", **headers},  # so that a reply's size is known as it is read
            timeout=self.limits.timeout,
            verify=trusted,
            follow_redirects=False,
            trust_env=False,  # a proxy would be another address
        )
        weakref.finalize(self, self.client.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker connects for itself, with the secrets of its own environment."""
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
            retry=retry_if_result(lambda outcome: isinstance(outcome, str)),
            stop=stop_after_attempt(attempts),
            wait=lambda state: min(limits.backoff * 2 ** min(state.attempt_number - 1, 30), limits.longest_wait),
            before_sleep=lambda _: on_retry(),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        if isinstance(outcome := retrying(self._attempt, request, expected, final), str):
            mend = "check that it is up, and that it takes such rows"
            raise ServiceError(f"the endpoint failed {attempts} times, last with {outcome}: {mend}")
        return outcome

    def _attempt(
        self, request: dict[str, Any], expected: Collection[int], final: Collection[int]
    ) -> Received | str | None:
        """Send one request. A string describes a failure that is worth a retry."""
        self.pace.wait_for_turn()
        try:
            response, contents = self._exchange(request)
        except httpx.HTTPError as error:
            return self.secrets.out_of_message(first_line(error))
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
        return failure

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
        status = f"status {code} {httpx.codes.get_reason_phrase(code)}".strip()
        if 300 <= code < 400:
            raise ServiceError(f"the endpoint redirects ({status}), which is never followed: give the final address")
        failure = status + quoted_body(contents, self.secrets)
        if code in TRANSIENT_STATUSES and code not in final:
            return failure
        mend = _MENDS.get(code, _USUAL_MEND)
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
