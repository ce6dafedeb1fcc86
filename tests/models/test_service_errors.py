"""A service's own words about an error, without its secrets or ours."""

import base64
import gc
import html
import json
from urllib.parse import quote, quote_plus

import httpx
import numpy as np
import pytest
from service import TENSORS, serving

import unmask
from unmask.models.endpoints.credentials import public_name
from unmask.models.endpoints.error_text import quoted_body
from unmask.models.endpoints.secrets import Secrets
from unmask.models.loading import load_model

SECRET = 'open/se+same "&<é>?'


def said(body, url="http://127.0.0.1", headers=None, extra=None):
    (secrets := Secrets()).note_sent(httpx.URL(url), headers or {}, extra or {})
    return quoted_body(body if isinstance(body, bytes) else body.encode(), secrets).removeprefix(' (it says "')[:-2]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (
            (400, {}, b'{"error": "expected 4 features"}'),
            'status 400 Bad Request .it says "expected 4 features".: check',
        ),
        ((503, {}, b"still loading"), 'failed 6 times, last with status 503 .* "still loading"'),
        ((413, {}, b""), "status 413 [A-Za-z ]+: send fewer rows"),
        ({"error": {"code": 7, "message": "quota spent"}}, 'reports an error .it says "quota spent"'),
        ({"error": True, "message": "quota spent", "predictions": [[0, 0]]}, "reports an error.*quota spent"),
        ({"status": "error", "predictions": [[0, 0]]}, "reports an error"),
        ({"predictions": [{"error": "out of memory"}]}, "reports an error.*out of memory"),
        ((200, {}, b'{"error":' * 700 + b"0" + b"}" * 700), "nested too deeply"),
        ({"message": "sign in first"}, "nothing at 'predictions'.*sign in first"),
        ((200, {}, b"<html><body><h1>Sign in</h1></body></html>"), 'not JSON .it says "Sign in"'),
    ],
)
def test_an_error_is_given_in_the_services_words(reply, message, tmp_path):
    gc.collect()  # a finaliser that ran at the limit of recursion would fail
    with serving(lambda _: reply, tmp_path) as server, pytest.raises(unmask.ServiceError, match=message):
        load_model(server.file).predict(np.zeros((1, 2)))


def test_a_field_that_reports_no_error_stops_nothing(tmp_path):
    replies = [None, False, "", "none", 0.02, [], {"code": 0, "message": "OK"}]
    with serving(lambda asked: {"error": replies[asked.number], "predictions": [[0, 1]]}, tmp_path) as server:
        model = load_model(server.file)
        assert [model.predict(np.zeros((1, 2))).tolist() for _ in replies] == [[[0, 1]]] * len(replies)


def test_an_answer_beside_an_error_counts_if_the_file_says_so(tmp_path):
    reply = {"error": "the image is blurred", "predictions": [[0, 1]]}
    with serving(lambda _: reply, tmp_path, TENSORS + "ignore_errors = true") as server:
        assert load_model(server.file).predict(np.zeros((1, 2))).tolist() == [[0, 1]]


def test_a_secret_from_the_environment_is_not_quoted_back(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM", "blue whale")
    description = TENSORS.replace("batch = 64", 'extra = { team = "${TEAM}" }')
    with serving(lambda asked: (400, {}, b"no " + asked.body), tmp_path, description) as server:
        with pytest.raises(unmask.ServiceError, match=r'no \{"team": ?"\[hidden\]"'):
            load_model(server.file).predict(np.zeros((1, 2)))
        assert server.seen[0].json["team"] == "blue whale"


@pytest.mark.parametrize(
    "spelt",
    [
        SECRET,
        SECRET.upper(),
        SECRET[:10],
        quote(SECRET, ""),
        quote(quote(SECRET, "")),
        quote_plus(SECRET).lower(),
        html.escape(SECRET),
        json.dumps(SECRET)[1:-1].replace("/", r"\/"),
        "".join(f"&#{ord(own)};" for own in SECRET),
        "".join(f"\\u{ord(own):04X}" for own in SECRET),
        SECRET.encode().hex(),
        base64.b64encode(SECRET.encode()).decode(),
    ],
)
def test_a_secret_is_hidden_in_any_spelling(spelt):
    for sent in (
        {"url": httpx.URL("http://127.0.0.1", username="ann", password=SECRET)},
        {"url": httpx.URL("http://127.0.0.1", params={"code": SECRET})},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"headers": {"X-Customer": SECRET}},
        {"extra": {"login": {"password": SECRET}}},
    ):
        assert said(f"saw {spelt} today", **sent) == "saw [hidden] today"


def test_a_secret_is_hidden_within_a_longer_base64_text():
    for lead in (b"", b"a", b"ab"):
        words = said(base64.urlsafe_b64encode(lead + b"sesame?>!"), headers={"X-Key": "sesame?>"})
        assert "[hidden]" in words
        assert len(words.replace("[hidden]", "")) <= 6


def test_each_cookie_and_a_short_password_are_hidden():
    sent = {"url": "http://ann:pw@127.0.0.1", "headers": {"Cookie": "a=lemon; b=melon"}}
    assert said("pw of ann is upward; melon YW5uOnB3", **sent) == "[hidden] of [hidden] is upward; [hidden] [hidden]"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("upstream refused Bearer abc.123", "upstream refused Bearer [hidden]"),
        ("retry with api_key=sesame&n=2", "retry with api_key=[hidden]&n=2"),
        ("config {'password': 'sesame'}", "config {'password': '[hidden]'}"),
        ("no postgres://root:se/same@db/x", "no postgres://db/x"),
        ("bad eyJhbGciOiJub25lIn0.eyJhIjoxfQ.c2ln", "bad [hidden]"),
        ("bad sk-test-madeUpForThisTest", "bad [hidden]"),
        ("bad 0123456789abcdef0123", "bad [hidden]"),
        ("bad Zm9vYmFy-YmF6_cXV4Zm9v-YmFyYmF6_cXV4", "bad [hidden]"),
    ],
)
def test_what_looks_like_a_key_is_hidden(text, shown):
    assert said(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'age'",
        "the token expired",
        "model resnet50_imagenet_v2_2024 has no input StatefulPartitionedCall/sequential_1/dense_12/MatMul",
        "1.2345678901234567e-05 is not within [0, 1]",
    ],
)
def test_ordinary_words_stay(text):
    assert said(text, headers={"Accept": "text/plain", "X-Model": "resnet50"}) == text


def test_words_are_short_and_cannot_steer_the_terminal():
    assert said(json.dumps({"detail": "a\x1b[2Jb\n\u202ec"})) == r"a\u001b[2Jb \u202ec"
    assert said(SECRET.encode("utf-16"), headers={"X-Key": SECRET}) == ""
    words = said("Traceback " + "frame " * 100_000 + "ValueError: 3 features")
    assert (words[:9], words[-22:], len(words) < 410) == ("Traceback", "ValueError: 3 features", True)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("https://ann:p@ s@host:8/invocations?code=x&model=a#key", "https://host:8/invocations?model=a"),
        ("https://host/0123456789abcdef0123/invocations?key=x", "https://host/[hidden]/invocations"),
        ("C:/runs/0123456789abcdef0123/model.py:build", "C:/runs/0123456789abcdef0123/model.py:build"),
        ("hf:someone/model@main", "hf:someone/model@main"),
    ],
)
def test_a_models_name_holds_no_credential(given, name):
    assert public_name(given) == name
