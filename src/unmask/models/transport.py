"""Send POST requests to one address, with a rate limit, time-outs, retries and Retry-After."""

import ssl
import time
import weakref
from collections.abc import Callable, Collection
from datetime import UTC
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import httpx
from tenacity import Retrying, retry_if_result, stop_after_attempt

from unmask.errors import InputError, RequestRefused, ServiceError, first_line
from unmask.models.endpoint_file import EndpointFile
from unmask.models.secrets import Secrets

TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}


class Transport:
    def __init__(self, file: EndpointFile, secrets: Secrets, folder: Path) -> None:
        self.limits, self.secrets, self.next_request_time = file.limits, secrets, 0.0
        address, headers = secrets.filled(file.url), secrets.filled(file.headers)
        try:
            self.url = httpx.URL(address)
        except httpx.InvalidURL:
            self.url = httpx.URL()
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise InputError("url in the endpoint file is no address: start it with http:// or https://")
        if bad := [name for name, value in headers.items() if not ((name + value).isascii() and value.isprintable())]:
            raise InputError(f"header {bad[0]} holds a line break or a letter outside ASCII: remove it")
        self.client = httpx.Client(
            headers={"Accept-Encoding": "identity", **headers},  # so that a reply's size is known as it is read
            timeout=self.limits.timeout,
            verify=ssl.create_default_context(cafile=file.ca_file and folder / file.ca_file),
            follow_redirects=False,
            trust_env=False,  # a proxy would be another address
        )
        weakref.finalize(self, self.client.close)

    def post(self, body: dict[str, Any], expected: Collection[int], on_retry: Callable[[], None]) -> bytes | None:
        """The reply's body, or None for a status among `expected`. `on_retry` may refuse a retry by raising."""
        limits, attempts = self.limits, self.limits.retries + 1
        retrying = Retrying(
            retry=retry_if_result(lambda outcome: isinstance(outcome, str)),
            stop=stop_after_attempt(attempts),
            wait=lambda state: min(limits.backoff * 2 ** min(state.attempt_number - 1, 30), limits.longest_wait),
            before_sleep=lambda _: on_retry(),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        if isinstance(outcome := retrying(self._attempt, body, expected), str):
            raise ServiceError(f"the endpoint failed {attempts} times, last with {outcome}: check that it is up")
        return outcome

    def _attempt(self, body: dict[str, Any], expected: Collection[int]) -> bytes | str | None:
        """Send one request. A string describes a failure that is worth a retry."""
        time.sleep(max(0, self.next_request_time - time.monotonic()))
        self.next_request_time = time.monotonic() + (1 / self.limits.rate if self.limits.rate else 0)
        try:
            response, contents = self._exchange(body)
        except httpx.HTTPError as error:
            return self.secrets.hidden(first_line(error))
        if response.status_code in expected:
            return None
        if response.is_success:
            return contents
        failure, wait = self._transient_failure(response), _retry_after(response)
        if wait > self.limits.longest_wait:
            raise ServiceError(f"the endpoint asks for a wait of {wait:.0f} s ({failure}): raise limits.longest_wait")
        self.next_request_time = max(self.next_request_time, time.monotonic() + wait)
        return failure

    def _exchange(self, body: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        deadline, contents = time.monotonic() + self.limits.timeout, bytearray()
        with self.secrets.out_of_logs(), self.client.stream("POST", self.url, **body) as response:
            for chunk in response.iter_bytes():
                contents += chunk
                if len(contents) > 1e6 * self.limits.reply_megabytes:
                    raise ServiceError(
                        f"a reply is over {self.limits.reply_megabytes:g} MB: raise limits.reply_megabytes"
                    )
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply did not end in time")
        return response, bytes(contents)

    def _transient_failure(self, response: httpx.Response) -> str:
        """Describe a status worth a retry, and raise for any other. The body may echo a secret, so is not quoted."""
        status = f"status {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}".strip()
        if response.status_code in TRANSIENT_STATUSES:
            return status
        if 300 <= response.status_code < 400:
            raise ServiceError(f"the endpoint redirects ({status}), which is never followed: give the final address")
        mend = "check the headers" if response.status_code in (401, 403) else "check the url and [request]"
        kind = RequestRefused if response.status_code in (400, 422) else ServiceError
        raise kind(f"the endpoint answers with {status}: {mend}, or list it in reply.reject_status")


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
