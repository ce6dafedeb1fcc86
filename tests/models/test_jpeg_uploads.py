"""A service that takes only JPEG files. The budget must hold for each file as it decodes."""

import base64
import io

import numpy as np
import pytest
import torch
from exact import audit, codes
from PIL import Image
from service import serving

import unmask
from unmask.data.uploads import FILE_TYPES, jpeg_error
from unmask.models.loading import load_model

X = np.random.default_rng(0).integers(20, 236, (3, 3, 8, 8), dtype=np.uint8)
X[1:] = X[0] + np.array([2, 7], np.uint8)[:, None, None, None]
Y, BOUNDARY = [0, 0, 0], X[0].mean() + 8.5  # the rows' mean levels must rise by 8.5, 6.5 and 1.5
RAW = '[request]\nformat = "image"\nimage_type = "jpeg"\nsend = "raw"\n[reply]\nscores = ""'
BATCHES = RAW.replace('"raw"', '"base64"\nbatch = 64')


def decoded(contents):
    return np.asarray(Image.open(io.BytesIO(contents), formats=["JPEG"])).transpose(2, 0, 1).astype(float)


def answer(request):
    return [[0, decoded(base64.b64decode(file)).mean() - BOUNDARY] for file in request.json]


def wrapper(x):
    return torch.stack([0 * x[:, 0, 0, 0], 255 * x.mean((1, 2, 3)) - BOUNDARY], 1)


@pytest.mark.parametrize(
    ("threat", "order", "levels", "options"),
    [(unmask.Linf, np.inf, 8, {"attack": unmask.attacks.RayS(queries=15)}), (unmask.L2, 2, 110, {"model": wrapper})],
)
def test_the_file_is_within_the_budget_and_fools_the_service(threat, order, levels, options, tmp_path):
    out = tmp_path / "out"
    with serving(answer, tmp_path, BATCHES) as server:
        models = {"served": server.file} if "model" in options else {"model": server.file}
        report = audit(eps=levels / 255, x=X, y=Y, threat=threat, out=out, max_queries=120, **models, **options)
        assert [row.status for row in report.rows] == ["robust", "broken", "broken"]
        for row in (1, 2):
            contents = (out / "uploaded" / f"{row}.jpg").read_bytes()
            assert any(base64.b64encode(contents).decode() in request.json for request in server.seen)
            size = np.linalg.norm((decoded(contents) - X[row]).ravel(), order)
            assert size <= 255 * report.rows[row].size + 1e-3 <= levels + 2e-3
            assert decoded(contents).mean() > BOUNDARY
        assert unmask.verify(out, server.file, X, Y)
    assert "jpeg-uploads" in codes(report)


@pytest.mark.slow
def test_a_row_that_needs_the_whole_budget_is_no_comfort(tmp_path):
    """At 7 levels the searches keep to 6, and the second row needs 6.5."""

    def gradient(x, weights):
        return weights[:, 1, None, None, None] * np.ones_like(x)

    with serving(answer, tmp_path, BATCHES) as server:
        report = audit(server.file, 7 / 255, X[[0, 1] * 3], [0] * 6, attack="fgsm", gradient=gradient)
    assert (report.counts.broken, report.untuned) == (0, [1, 3, 5])
    assert "3 of 6 rows broken" in repr(unmask.gate(report, max_success_rate=0.25))


def test_pixels_within_the_budget_do_not_count_if_their_file_is_not(tmp_path):
    def beyond_reach(request):
        return [0, np.abs(decoded(request.body) - X[0]).max() - 4.5]

    given = X[:1] + np.where(X[:1] % 2, 4, -4)
    with serving(beyond_reach, tmp_path, RAW) as server:
        assert load_model(server.file).predict(given / 255).argmax() == 1
        adaptive = unmask.Adaptive(examples=given.astype(np.float32) / 255)
        report = audit(server.file, 4 / 255, X[:1], max_queries=40, adaptive=adaptive)
    assert server.seen[0].headers["Content-Type"] == "image/jpeg"
    assert (report.counts.broken, report.counts.robust) == (0, 1)


@pytest.mark.parametrize(
    ("threat", "message"), [(unmask.Linf(1 / 255), "uses up a budget"), (unmask.L0(3), "only linf and l2")]
)
def test_a_budget_that_the_file_would_use_up_is_refused(threat, message, tmp_path):
    with serving(answer, tmp_path, BATCHES) as server, pytest.raises(unmask.InputError, match=message):
        unmask.audit(server.file, X, Y, threat=threat)
    assert not server.seen


@pytest.mark.parametrize("shape", [(3, 5, 9), (5, 9, 3), (1, 5, 9), (5, 9)])
def test_a_file_is_known_to_be_that_of_its_row(shape):
    row, kind = np.random.default_rng(0).integers(0, 256, shape) / 255, FILE_TYPES["jpeg"]
    Image.open(io.BytesIO(contents := kind.written(row, (0, 1)))).save(again := io.BytesIO(), "JPEG", quality=90)
    assert [kind.holds(own, row, (0, 1)) for own in (contents, again.getvalue(), b"")] == [True, False, False]
    assert np.abs(jpeg_error(row, (0, 1))).max() == 1
